# Installs the library, its headers, the command, and the files that find them. All paths are
# relative, so the prefix may be chosen at install time or moved afterwards.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/cairn)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})

set_target_properties(cairn_cli PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
install(TARGETS cairn EXPORT cairn)
install(TARGETS cairn_cli)
install(DIRECTORY include/cairn TYPE INCLUDE PATTERN private*.h EXCLUDE)

install(EXPORT cairn NAMESPACE cairn:: FILE cairnConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(cairnConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/cairnConfigVersion.cmake DESTINATION ${package_dir})

configure_file(cmake/cairn.pc.in cairn.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/cairn.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
