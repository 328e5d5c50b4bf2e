# The command uses the public API alone. From src/ it takes its own headers, and inline
# helpers from base. It is a library, so that the Python package can hold it too.
add_library(weightcast_command STATIC
  flags.cpp models.cpp output.cpp plan.cpp run.cpp values.cpp)
if(WEIGHTCAST_HAS_MPI)
  target_sources(weightcast_command PRIVATE
    display.cpp dumps.cpp mpi.cpp mpi_job.cpp random.cpp rank_texts.cpp sync.cpp weights.cpp
    doctor/diagnosis.cpp doctor/doctor.cpp doctor/probe.cpp doctor/report.cpp)
else()
  target_sources(weightcast_command PRIVATE no_mpi.cpp)
endif()
target_include_directories(weightcast_command PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(weightcast_command
  PRIVATE weightcast CLI11::CLI11 nlohmann_json::nlohmann_json xxhash::xxhash)
weightcast_compile_as_one(weightcast_command)
weightcast_optimise_less(weightcast_command -O1)
set_property(SOURCE random.cpp PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)  # it draws each element
set_property(SOURCE flags.cpp PROPERTY COMPILE_DEFINITIONS WEIGHTCAST_VERSION="${PROJECT_VERSION}")
set_property(SOURCE flags.cpp PROPERTY COMPILE_OPTIONS -Og)  # CLI11 takes long to optimise

if(NOT SKBUILD)
  add_executable(weightcast_cli main.cpp)
  set_target_properties(weightcast_cli PROPERTIES OUTPUT_NAME weightcast)
  target_link_libraries(weightcast_cli PRIVATE weightcast_command)
endif()
