add_executable(rendezvous_host host.cpp)
target_link_libraries(rendezvous_host PRIVATE weightcast no_dns)
weightcast_compile_quickly(rendezvous_host weightcast)

weightcast_add_tests(rendezvous
  SOURCES bad_input_test.cpp channel_test.cpp elastic_test.cpp host_test.cpp joining_test.cpp
          links_test.cpp
  LINK weightcast no_dns)
target_compile_definitions(rendezvous_test PRIVATE HOST_PROGRAM="$<TARGET_FILE:rendezvous_host>")
add_dependencies(rendezvous_test rendezvous_host)

if(WEIGHTCAST_HAS_MPI)
  weightcast_add_rank_tests(mpi_world SOURCES mpi_world_test.cpp LINK weightcast BACKENDS mpi RANKS 2)
endif()

if(WEIGHTCAST_HAS_UCX)
  weightcast_add_test_program(ucx SOURCES ucx_test.cpp LINK weightcast no_dns)
  weightcast_time_limit(limit 120)
  set(names shared-memory tcp)
  set(transports sm,self tcp)
  foreach(name allowed IN ZIP_LISTS names transports)
    add_test(NAME ucx.${name} COMMAND ucx_test)
    set_tests_properties(ucx.${name} PROPERTIES
      TIMEOUT ${limit} LABELS thorough
      ENVIRONMENT "UCX_NET_DEVICES=lo;UCX_TLS=${allowed};OMP_NUM_THREADS=1")
  endforeach()
endif()
