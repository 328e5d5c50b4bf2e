add_executable(world_host host.cpp)
target_link_libraries(world_host PRIVATE weightcast no_dns)
weightcast_optimise_less(world_host -O0)

weightcast_add_tests(world
  SOURCES all_gather_test.cpp door_test.cpp elastic_test.cpp host_test.cpp joining_test.cpp
          meeting_test.cpp traffic_test.cpp
  LINK weightcast no_dns)
target_compile_definitions(world_test PRIVATE HOST_PROGRAM="$<TARGET_FILE:world_host>")
add_dependencies(world_test world_host)

if(WEIGHTCAST_HAS_MPI)
  weightcast_add_rank_tests(mpi_world SOURCES mpi_world_test.cpp LINK weightcast BACKENDS mpi RANKS 2)
endif()
