# The package that find_package(fanfold) finds. The library is shared, so it needs no other.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/fanfold)
install(TARGETS fanfold EXPORT fanfold INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/fanfold TYPE INCLUDE)
install(EXPORT fanfold FILE fanfold-config.cmake NAMESPACE fanfold:: DESTINATION ${package_dir})
write_basic_package_version_file(fanfold-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/fanfold-config-version.cmake DESTINATION ${package_dir})
