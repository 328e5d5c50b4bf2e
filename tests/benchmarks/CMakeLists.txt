add_executable(benchmark_layouts layouts.cpp)
target_include_directories(benchmark_layouts PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(benchmark_layouts PRIVATE weightcast_layout torch CLI11::CLI11)
set_target_properties(benchmark_layouts PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Checks that it runs and that the forms agree, and none of its times.
add_test(NAME benchmarks.layouts
  COMMAND benchmark_layouts --experts 2 --rows 256 --columns 256 --repeats 1)
set_tests_properties(benchmarks.layouts PROPERTIES TIMEOUT 120)

add_subdirectory(scale)

if(WEIGHTCAST_HAS_CUDA)
  add_subdirectory(gpu)
  add_subdirectory(instructions)
endif()
