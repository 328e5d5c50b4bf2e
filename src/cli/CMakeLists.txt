find_package(CLI11 REQUIRED GLOBAL)

# The command uses the public API alone. From src/ it takes its own headers and the inline text().
add_executable(weightcast_cli
  display.cpp dumps.cpp job.cpp main.cpp models.cpp output.cpp plan.cpp post.cpp random.cpp
  request.cpp sync.cpp values.cpp weights.cpp)
set_target_properties(weightcast_cli PROPERTIES OUTPUT_NAME weightcast)
target_include_directories(weightcast_cli PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(weightcast_cli
  PRIVATE weightcast CLI11::CLI11 nlohmann_json::nlohmann_json xxhash::xxhash)
set_property(SOURCE request.cpp PROPERTY COMPILE_DEFINITIONS WEIGHTCAST_VERSION="${PROJECT_VERSION}")
set_property(SOURCE request.cpp PROPERTY COMPILE_OPTIONS -Og)  # CLI11 takes long to optimise
