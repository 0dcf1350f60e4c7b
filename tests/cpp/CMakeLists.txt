find_package(GTest QUIET)
if(NOT GTest_FOUND)
  skip_test(fanfold_tests "needs GoogleTest, such as the package libgtest-dev")
  return()
endif()
include(GoogleTest)

add_executable(fanfold_tests
  c_interface_test.cpp group_test.cpp network_test.cpp scenario.cpp scheduler.cpp scheduler_test.cpp
  sharing_test.cpp)
target_include_directories(fanfold_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fanfold_tests PRIVATE fanfold::fanfold GTest::gtest_main)
fanfold_warnings(fanfold_tests)

if(FANFOLD_CUDA)
  add_library(fanfold_fences OBJECT fences.cu)
  set_target_properties(fanfold_fences PROPERTIES
    CUDA_PTX_COMPILATION ON CUDA_ARCHITECTURES 90-virtual CUDA_STANDARD 20)
  target_include_directories(fanfold_fences PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_compile_options(fanfold_fences PRIVATE --expt-relaxed-constexpr)
  fanfold_warnings(fanfold_fences)
  add_dependencies(fanfold_tests fanfold_fences)
  target_sources(fanfold_tests PRIVATE fences_test.cpp)
  target_compile_definitions(fanfold_tests PRIVATE FENCES_PTX="$<TARGET_OBJECTS:fanfold_fences>")

  add_library(fanfold_profiler MODULE profiler.cpp)
  target_link_libraries(fanfold_profiler PRIVATE CUDA::nvtx3)
  add_test(NAME Nvtx.RangesNameTheCalls COMMAND fanfold_tests --gtest_filter=CInterface.Each*)
  set_tests_properties(Nvtx.RangesNameTheCalls PROPERTIES
    ENVIRONMENT NVTX_INJECTION64_PATH=$<TARGET_FILE:fanfold_profiler>
    PASS_REGULAR_EXPRESSION "fanfold plan.*fanfold dispatch.*fanfold combine")

  find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_ROOT}/lib64)
  if(NCCL_LIBRARY)
    target_sources(fanfold_tests PRIVATE nccl_test.cpp)
    target_link_libraries(fanfold_tests PRIVATE ${NCCL_LIBRARY})
  endif()
  # After the NCCL test, which cannot fork once CUDA has started.
  target_sources(fanfold_tests PRIVATE division_test.cu pcie_test.cpp)
  target_link_libraries(fanfold_tests PRIVATE CUDA::cudart_static)
  target_compile_options(fanfold_tests PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)

  # The library's own objects. The fakes come before CUDA's runtime, so the linker takes them.
  add_executable(fanfold_cluster_tests cluster_test.cpp fake_cluster.cpp $<TARGET_OBJECTS:fanfold>)
  target_include_directories(fanfold_cluster_tests PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_include_directories(fanfold_cluster_tests SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(fanfold_cluster_tests PRIVATE GTest::gtest_main CUDA::cudart_static)
  target_link_options(fanfold_cluster_tests PRIVATE
    LINKER:--allow-multiple-definition,--wrap=dlopen,--wrap=dlsym)
  set_target_properties(fanfold_cluster_tests PROPERTIES ENABLE_EXPORTS ON)
  fanfold_warnings(fanfold_cluster_tests)
  gtest_discover_tests(fanfold_cluster_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)

  add_test(NAME Build.NamesAToolkitThatIsTooOld COMMAND ${CMAKE_COMMAND}
    -DCMAKE_MODULE_PATH=${CMAKE_CURRENT_SOURCE_DIR}/old_toolkit -P ${PROJECT_SOURCE_DIR}/cmake/toolkit.cmake)
  set_tests_properties(Build.NamesAToolkitThatIsTooOld PROPERTIES
    PASS_REGULAR_EXPRESSION "needs CUDA 12.8 or newer, and /old/bin has 12.4")
endif()

# The scheduler has a single thread, so ThreadSanitizer would only slow it down.
if(FANFOLD_SANITIZE MATCHES "thread")
  set(filter TEST_FILTER "-Scheduler*")
endif()
gtest_discover_tests(fanfold_tests DISCOVERY_MODE PRE_TEST ${filter} PROPERTIES TIMEOUT 600
  ENVIRONMENT ASAN_OPTIONS=detect_stack_use_after_return=0)
