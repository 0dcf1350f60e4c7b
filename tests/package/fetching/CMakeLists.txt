# The examples again, on a fanfold that is part of the build.
cmake_minimum_required(VERSION 3.26)
project(fetching LANGUAGES C CXX)

include(FetchContent)
FetchContent_Declare(fanfold SOURCE_DIR ${PROJECT_SOURCE_DIR}/../../.. OVERRIDE_FIND_PACKAGE)
enable_testing()
add_subdirectory(../../../examples/native examples)
