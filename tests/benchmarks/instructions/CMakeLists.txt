set(kernels "$<FILTER:$<TARGET_OBJECTS:weightcast_kernels>,INCLUDE,launch[.]cu>")

add_executable(benchmark_launches EXCLUDE_FROM_ALL launches.cpp)
target_include_directories(benchmark_launches PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(benchmark_launches PRIVATE weightcast_kernels nlohmann_json::nlohmann_json)

add_executable(benchmark_quantising_launches EXCLUDE_FROM_ALL quantising_launches.cpp)
target_include_directories(benchmark_quantising_launches PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(benchmark_quantising_launches
  PRIVATE weightcast_layout torch nlohmann_json::nlohmann_json)

# Needs cuobjdump and nvdisasm on PATH, and a build that covers sm_90.
set(counter ${Python3_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/count.py ${kernels})
add_custom_target(instruction_counts
  COMMAND benchmark_launches | ${counter}
  COMMAND benchmark_quantising_launches | ${counter}
  DEPENDS benchmark_launches benchmark_quantising_launches
  USES_TERMINAL)

# The test must know how many kinds of machine code there are, which `native` and `all` do not say.
set(architectures ${CMAKE_CUDA_ARCHITECTURES})
list(FILTER architectures INCLUDE REGEX "^[0-9]+[a-z]?(-real)?$")
list(LENGTH architectures count)
if(count GREATER 0)
  weightcast_add_pytest(kernels.local_memory test_local_memory.py TIMEOUT 120
    ENV KERNELS=${kernels} ARCHITECTURES=${count} NVCC=${CMAKE_CUDA_COMPILER}
      HOST_COMPILER=${CMAKE_CUDA_HOST_COMPILER})
endif()
