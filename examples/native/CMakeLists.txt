# A project of its own, which uses an installed fanfold:
#   cmake -S examples/native -B build/native -DCMAKE_PREFIX_PATH=<where fanfold is installed>
cmake_minimum_required(VERSION 3.26)
project(fanfold_examples LANGUAGES C CXX)

find_package(fanfold 0.1 REQUIRED)
find_package(MPI COMPONENTS C)
enable_testing()

add_executable(with_threads with_threads.cpp)
target_link_libraries(with_threads PRIVATE fanfold::fanfold)
add_test(NAME with_threads COMMAND with_threads)

if(MPI_FOUND)
  add_executable(with_mpi with_mpi.c)
  target_link_libraries(with_mpi PRIVATE fanfold::fanfold MPI::MPI_C)
  add_test(NAME with_mpi COMMAND ${MPIEXEC_EXECUTABLE} -n 3 --oversubscribe $<TARGET_FILE:with_mpi>)
endif()
