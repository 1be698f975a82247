# What `cmake --install` gives, and what goes in a wheel beside the Python sources.
if(SKBUILD)
  set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS _native commd commd_main commctl
    LIBRARY DESTINATION commd RUNTIME DESTINATION commd/bin)
  return()
endif()

include(CMakePackageConfigHelpers)
# Before 1.0, a minor version may change the ABI.
set_target_properties(commd PROPERTIES VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
set_target_properties(commd commd_main commctl PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
install(TARGETS commd_main commctl)
install(TARGETS commd EXPORT commd LIBRARY DESTINATION lib INCLUDES DESTINATION include)
install(DIRECTORY client/include/ kernels/base/public/ DESTINATION include)
install(EXPORT commd NAMESPACE commd:: FILE commdConfig.cmake DESTINATION lib/cmake/commd)
write_basic_package_version_file(commdConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/commdConfigVersion.cmake DESTINATION lib/cmake/commd)
install(DIRECTORY proto/commd DESTINATION share/commd/proto)
install(FILES deploy/commd.toml deploy/commd.service DESTINATION share/commd)
install(DIRECTORY deploy/monitoring DESTINATION share/commd)
