add_library(benchmark_rows STATIC
  bench.cpp broadcast_loop.cpp buckets.cpp layouts.cpp quantising.cpp ranks.cpp table.cpp timing.cpp
  updates.cpp weights.cpp)
target_include_directories(benchmark_rows PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(benchmark_rows PUBLIC weightcast NCCL::nccl)
weightcast_compile_as_one(benchmark_rows)

add_executable(benchmark_gpu main.cpp)
target_link_libraries(benchmark_gpu PRIVATE benchmark_rows CLI11::CLI11)
set_target_properties(benchmark_gpu PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_dependencies(gpu_tests benchmark_gpu)

set(two_ranks ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 2 $<TARGET_FILE:benchmark_gpu>)
add_test(NAME benchmarks.gpu COMMAND ${two_ranks})
set_tests_properties(benchmarks.gpu PROPERTIES LABELS "gpu;slow" RUN_SERIAL ON)

# These check the rows' results, and none of their times.
add_test(NAME benchmarks.gpu_on_host COMMAND ${two_ranks} --host --tiny)
weightcast_add_rank_tests(benchmarks SOURCES rows_test.cpp LINK benchmark_rows
  BACKENDS nccl-double RANKS 2)

weightcast_time_limit(limit 300)
set_tests_properties(benchmarks.gpu benchmarks.gpu_on_host PROPERTIES
  TIMEOUT ${limit} PROCESSORS 2 ENVIRONMENT "${mpi_settings}")
