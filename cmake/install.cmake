# What a wheel holds, or else what `cmake --install` gives.

# Whatever was linked from outside, such as MPI, stays where it was.
function(weightcast_search_at_run_time folders)
  set_target_properties(${ARGN} PROPERTIES INSTALL_RPATH "${folders}" INSTALL_RPATH_USE_LINK_PATH ON)
endfunction()

if(SKBUILD)
  set(binaries weightcast weightcast_python)
  if(WEIGHTCAST_HAS_MPI)
    list(APPEND binaries weightcast_mpi_plugin)
  endif()
  # Under its usual name, a C++ installation in LD_LIBRARY_PATH would be loaded in its place.
  set_target_properties(weightcast PROPERTIES OUTPUT_NAME weightcast_bundled)
  # torch's libraries are loaded by the time that these are.
  weightcast_search_at_run_time("$ORIGIN" ${binaries})
  set(folder weightcast/${WEIGHTCAST_BUILD_FOLDER})
  install(TARGETS ${binaries} LIBRARY DESTINATION ${folder})
  install(FILES ${PROJECT_BINARY_DIR}/python/${folder}/torch_build.txt DESTINATION ${folder})
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/weightcast)

# CMake leaves out libraries under the source folder, which is where a virtual environment often is.
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set(folders "$ORIGIN/${bin_to_lib}" ${TORCH_INSTALL_PREFIX}/lib)
if(TORCH_NCCL_LIBRARY)
  list(APPEND folders ${TORCH_INSTALL_PREFIX}/../nvidia/nccl/lib)
endif()
weightcast_search_at_run_time("${folders}" weightcast weightcast_cli)

# Programs keep compiling against later versions, but structs grow, so each has an ABI of its own.
set_target_properties(weightcast PROPERTIES
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
write_basic_package_version_file(weightcastConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/weightcastConfig.cmake.in weightcastConfig.cmake @ONLY)

install(TARGETS weightcast EXPORT weightcastTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS weightcast_cli)
install(DIRECTORY include/weightcast TYPE INCLUDE)
install(EXPORT weightcastTargets NAMESPACE weightcast:: DESTINATION ${package_folder})
install(FILES cmake/torch.cmake ${PROJECT_BINARY_DIR}/weightcastConfig.cmake
  ${PROJECT_BINARY_DIR}/weightcastConfigVersion.cmake DESTINATION ${package_folder})
