add_executable(benchmark_scale broadcasters.cpp main.cpp members.cpp planned_job.cpp processes.cpp)
target_include_directories(benchmark_scale
  PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(benchmark_scale PRIVATE weightcast no_dns nlohmann_json::nlohmann_json)
# It stays optimised, because the library also runs the program's copies of shared templates.
weightcast_compile_as_one(benchmark_scale)
set_target_properties(benchmark_scale PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# These check that each job runs and verifies itself, and none of the figures.
set(tiny $<TARGET_FILE:benchmark_scale> tiny ${PROJECT_SOURCE_DIR}/launch/models/moe-256mib)
add_test(NAME benchmarks.scale.store
  COMMAND ${tiny} join control latency-tcp descriptors-few idle-elastic)
add_test(NAME benchmarks.scale.mpi
  COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 2 ${tiny} idle-mpi)
weightcast_time_limit(limit 120)
set_tests_properties(benchmarks.scale.store benchmarks.scale.mpi PROPERTIES
  TIMEOUT ${limit} ENVIRONMENT "${mpi_settings};OMP_NUM_THREADS=1")
