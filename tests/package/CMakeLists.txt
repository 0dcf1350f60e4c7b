# Builds and runs the native examples outside the tree, as their users would.
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
add_test(NAME Package.Installs COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)

function(add_consumer name source)
  add_test(NAME Package.${name} COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${source} ${CMAKE_CURRENT_BINARY_DIR}/${name}
    --build-generator ${CMAKE_GENERATOR} --build-options ${ARGN}
    --test-command ${CMAKE_CTEST_COMMAND} --output-on-failure --no-tests=error)
  # Containers run as root, which Open MPI otherwise refuses.
  set_tests_properties(Package.${name} PROPERTIES TIMEOUT 600 FIXTURES_REQUIRED installed
    ENVIRONMENT "OMPI_ALLOW_RUN_AS_ROOT=1;OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1;OMPI_MCA_btl=self,vader")
endfunction()

find_package(MPI QUIET)
if(NOT MPI_FOUND)
  skip_test(Package.with_mpi "needs Open MPI, such as the package libopenmpi-dev")
endif()

add_consumer(IsFound ${PROJECT_SOURCE_DIR}/examples/native -DCMAKE_PREFIX_PATH=${prefix})
add_consumer(IsFetched ${CMAKE_CURRENT_SOURCE_DIR}/fetching -DFANFOLD_CUDA=OFF)
