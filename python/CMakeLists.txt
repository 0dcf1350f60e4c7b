find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core STABLE_ABI NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS
  binding/call.cpp
  binding/combine.cpp
  binding/dispatch.cpp
  binding/member.cpp
  binding/module.cpp
  binding/plan.cpp
  binding/pytorch.cpp
  binding/release.cpp
  binding/set_up.cpp
  binding/tensor.cpp)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_core PRIVATE fanfold::fanfold)
# PyTorch brings its own CUDA runtime, which must not bind to the one linked in here.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
list(JOIN CMAKE_CUDA_ARCHITECTURES ", " architectures)
target_compile_definitions(_core PRIVATE FANFOLD_CUDA_ARCHITECTURES="${architectures}")
fanfold_warnings(_core)
nanobind_add_stub(core_stub MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)
install(TARGETS _core LIBRARY DESTINATION fanfold)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi DESTINATION fanfold)
