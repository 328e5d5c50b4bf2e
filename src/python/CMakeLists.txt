set(package ${PROJECT_BINARY_DIR}/python/weightcast)
set(binaries ${package}/${WEIGHTCAST_BUILD_FOLDER})

Python3_add_library(weightcast_python MODULE WITH_SOABI
  core/broadcaster.cpp core/calls.cpp core/convert.cpp core/derived.cpp core/layouts.cpp
  core/logging.cpp core/models.cpp core/module.cpp core/module_survey.cpp core/mpi.cpp
  core/shard_table.cpp core/tensors.cpp core/worlds.cpp)
set_target_properties(weightcast_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${binaries}
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_compile_options(weightcast_python PRIVATE -Og)  # glue, which takes long to optimise
weightcast_compile_as_one(weightcast_python)
target_include_directories(weightcast_python PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(weightcast_python SYSTEM PRIVATE ${WEIGHTCAST_PYBIND11_INCLUDE_DIR})
target_link_libraries(weightcast_python
  PRIVATE weightcast weightcast_command ${WEIGHTCAST_TORCH_PACKAGE}/lib/libtorch_python.so
    ${CMAKE_DL_LIBS})
weightcast_hide_dependencies(weightcast_python)

if(WEIGHTCAST_HAS_MPI)
  add_library(weightcast_mpi_plugin MODULE mpi_plugin.cpp)
  set_target_properties(weightcast_mpi_plugin PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${binaries})
  target_link_libraries(weightcast_mpi_plugin PRIVATE weightcast weightcast_mpi_command)
  weightcast_hide_dependencies(weightcast_mpi_plugin)
  if(SKBUILD)
    target_sources(weightcast_mpi_plugin PRIVATE $<TARGET_OBJECTS:weightcast_mpi>)
  endif()
  add_dependencies(weightcast_python weightcast_mpi_plugin)
  target_compile_definitions(weightcast_python
    PRIVATE WEIGHTCAST_MPI_PLUGIN="$<TARGET_FILE_NAME:weightcast_mpi_plugin>")
endif()

file(CONFIGURE OUTPUT ${binaries}/torch_build.txt CONTENT "@WEIGHTCAST_TORCH_BUILD@\n" @ONLY)
configure_file(in_tree_init.py.in ${package}/__init__.py @ONLY)
