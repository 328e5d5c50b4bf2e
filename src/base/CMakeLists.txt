weightcast_add_component(base
  SOURCES dense_cause.cpp detachable_thread.cpp fault.cpp log.cpp name_set.cpp options.cpp
          tensor.cpp text.cpp
  OPTIMISE -O2
  USES spdlog::headers Threads::Threads)

# The script runs in the build, and also now, for tools that read sources without building. The id
# has a library of its own, so that a new one does not link the tests of every component again.
set(id_source ${CMAKE_CURRENT_BINARY_DIR}/build_id.cpp)
set(write_id ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=${id_source}
  -P ${PROJECT_SOURCE_DIR}/cmake/build_id.cmake)
execute_process(COMMAND ${write_id} COMMAND_ERROR_IS_FATAL ANY)
add_custom_command(OUTPUT ${id_source} COMMAND ${write_id} DEPFILE ${id_source}.d
  DEPENDS ${PROJECT_SOURCE_DIR}/cmake/build_id.cmake COMMENT "Checking the build id" VERBATIM)
weightcast_add_component(build_id SOURCES ${id_source} DEPENDS base)
set_target_properties(weightcast_build_id PROPERTIES UNITY_BUILD OFF)
