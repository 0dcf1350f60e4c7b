find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS
  binding/module.cpp binding/set_up.cpp)
target_link_libraries(_core PRIVATE fanfold::fanfold)
# PyTorch brings its own CUDA runtime, which must not bind to the one linked in here.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
list(JOIN CMAKE_CUDA_ARCHITECTURES ", " architectures)
target_compile_definitions(_core PRIVATE FANFOLD_CUDA_ARCHITECTURES="${architectures}")
fanfold_warnings(_core)
install(TARGETS _core LIBRARY DESTINATION fanfold)
