# Before CUDA is enabled, since an old nvcc would fail there on the architectures, with no advice.
find_package(CUDAToolkit REQUIRED)
if(CUDAToolkit_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "fanfold needs CUDA 12.8 or newer, and ${CUDAToolkit_BIN_DIR} has "
    "${CUDAToolkit_VERSION}. Put a newer nvcc on the PATH, or set FANFOLD_CUDA=OFF for the CPU alone.")
endif()

# Only the header: the library is loaded when a group needs it. pip's builds bring NVIDIA's wheel.
set(python python3)
if(Python_EXECUTABLE)
  set(python ${Python_EXECUTABLE})
endif()
execute_process(COMMAND ${python} -c "import nvidia.nccl; print(*nvidia.nccl.__path__, sep=';')"
  OUTPUT_VARIABLE wheel OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} PATHS ${wheel} PATH_SUFFIXES include)
if(NOT NCCL_INCLUDE_DIR)
  message(FATAL_ERROR "fanfold needs nccl.h of NCCL 2.18 or newer. Run `pip install "
    "nvidia-nccl-cu13`, install libnccl-dev, or set NCCL_INCLUDE_DIR.")
endif()
