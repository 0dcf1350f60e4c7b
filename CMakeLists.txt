cmake_minimum_required(VERSION 3.26)
project(fanfold VERSION 0.1.0 LANGUAGES CXX)

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  set(has_nvcc ON)
endif()

option(FANFOLD_CUDA "Build the GPU back end" ${has_nvcc})
option(FANFOLD_PYTHON "Build the Python module" OFF)
option(FANFOLD_TESTS "Build the C++ tests and benchmarks" OFF)
option(FANFOLD_WERROR "Treat warnings as errors" OFF)
set(FANFOLD_SANITIZE "" CACHE STRING "Sanitizers for host code, as for -fsanitize=")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

if(FANFOLD_SANITIZE)
  add_compile_options(-fsanitize=${FANFOLD_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${FANFOLD_SANITIZE})
endif()

function(fanfold_warnings target)
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wpedantic -Wshadow>
    $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>)
  set_target_properties(${target} PROPERTIES COMPILE_WARNING_AS_ERROR ${FANFOLD_WERROR})
endfunction()

# Shared, a library for C needs neither C++ nor CUDA of its users. The Python module swallows it.
set(kind SHARED)
if(FANFOLD_PYTHON)
  set(kind STATIC)
endif()
add_library(fanfold ${kind}
  src/backend/cpu/backend.cpp
  src/backend/cpu/sums.cpp
  src/backend/cpu/worker.cpp
  src/common/set_up.cpp
  src/host/c_interface.cpp
  src/host/checks.cpp
  src/host/domains.cpp
  src/host/dtype.cpp
  src/host/faults.cpp
  src/host/group.cpp
  src/host/launcher.cpp
  src/host/placement.cpp
  src/host/plan.cpp
  src/host/platform.cpp
  src/host/rank.cpp
  src/internode/sendrecv/host_handshake.cpp
  src/internode/sendrecv/interfaces.cpp
  src/internode/sendrecv/link.cpp
  src/internode/sendrecv/send_counts.cpp
  src/internode/sendrecv/network.cpp
  src/internode/sendrecv/pipeline.cpp
  src/internode/sendrecv/sockets.cpp
  src/memory/descriptors.cpp
  src/memory/host_memory.cpp)
add_library(fanfold::fanfold ALIAS fanfold)
target_include_directories(fanfold PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
set_target_properties(fanfold PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_features(fanfold PUBLIC cxx_std_20)
target_compile_definitions(fanfold PUBLIC FANFOLD_WITH_CUDA=$<BOOL:${FANFOLD_CUDA}>)
target_link_libraries(fanfold PRIVATE Threads::Threads)
# The order of roundings is part of the contract, so only an explicit fma may fuse.
set_source_files_properties(src/backend/cpu/sums.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off")
fanfold_warnings(fanfold)

if(FANFOLD_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90-real 100-real 120)
  endif()
  include(cmake/toolkit.cmake)
  enable_language(CUDA)
  target_include_directories(fanfold SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_sources(fanfold PRIVATE
    src/backend/cuda/backend.cpp
    src/backend/cuda/direct_kernels.cu
    src/backend/cuda/grid.cpp
    src/backend/cuda/ring_kernels.cu
    src/backend/cuda/shared_gpu/local_launcher.cpp
    src/backend/cuda/task_kernels.cu
    src/backend/cuda/yardstick.cu
    src/internode/sendrecv/communicator.cpp
    src/internode/sendrecv/nccl_link.cpp
    src/internode/sendrecv/commit_flags.cu
    src/memory/gpu_memory.cpp
    src/memory/peer_access.cpp)
  set_target_properties(fanfold PROPERTIES
    CUDA_STANDARD 20 CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
  target_compile_options(fanfold PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr --threads=0>)
  target_link_libraries(fanfold PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
  # The user's own CUDA runtime must not bind to the one linked in here.
  target_link_options(fanfold PRIVATE LINKER:--exclude-libs,ALL)
endif()

if(FANFOLD_PYTHON)
  add_subdirectory(python)
else()
  include(cmake/install.cmake)
endif()
if(FANFOLD_TESTS)
  enable_testing()
  function(skip_test name reason)
    add_test(NAME "${name} (${reason})" COMMAND ${CMAKE_COMMAND} -E echo skipped)
    set_tests_properties("${name} (${reason})" PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
  endfunction()
  add_subdirectory(tests/cpp)
  add_subdirectory(benchmarks)
  if(NOT FANFOLD_PYTHON AND NOT FANFOLD_SANITIZE)
    add_subdirectory(tests/package)
  endif()
endif()
