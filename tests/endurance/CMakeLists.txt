# launch/sanitize builds this one alone, so it links only the components that it needs.
weightcast_add_tests(threads SOURCES threads_test.cpp LINK weightcast_runtime torch)

if(WEIGHTCAST_HAS_MPI)
  weightcast_add_rank_tests(endurance
    SOURCES endurance_test.cpp growth.cpp
    LINK update_support
    BACKENDS mpi tcp
    RANKS 3
    TCP_RANKS 3
    THOROUGH .
    TIMEOUT 600)
  # Two caches that fill slowly up to a bound, and so look like a leak: malloc's for each thread,
  # and torch's record of the last collectives.
  set_property(TEST endurance.mpi.np3 endurance.tcp.np3 APPEND PROPERTY ENVIRONMENT
    GLIBC_TUNABLES=glibc.malloc.tcache_count=0 TORCH_FR_BUFFER_SIZE=0)
endif()
