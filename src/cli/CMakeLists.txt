# The command uses the public API alone. From src/ it takes its own headers, and inline helpers from
# base. It is in libraries, so that the Python package can hold it too. Whatever links them defines
# `run_as_rank`, as mpi.cpp and no_mpi.cpp do.
function(weightcast_add_command_library target)
  add_library(${target} STATIC ${ARGN})
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${target}
    PRIVATE weightcast CLI11::CLI11 nlohmann_json::nlohmann_json xxhash::xxhash)
  weightcast_compile_as_one(${target})
  weightcast_optimise_less(${target} -O1)
endfunction()

weightcast_add_command_library(weightcast_command
  flags.cpp models.cpp output.cpp plan.cpp run.cpp values.cpp)
set_property(SOURCE flags.cpp PROPERTY COMPILE_DEFINITIONS WEIGHTCAST_VERSION="${PROJECT_VERSION}")
set_property(SOURCE flags.cpp PROPERTY COMPILE_OPTIONS -Og)  # CLI11 takes long to optimise

if(WEIGHTCAST_HAS_MPI)
  weightcast_add_command_library(weightcast_mpi_command
    display.cpp dumps.cpp mpi.cpp mpi_job.cpp random.cpp rank_texts.cpp sync.cpp weights.cpp
    doctor/diagnosis.cpp doctor/doctor.cpp doctor/probe.cpp doctor/report.cpp)
  target_link_libraries(weightcast_mpi_command PUBLIC weightcast_command MPI::MPI_CXX)
  set_property(SOURCE random.cpp PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)  # it draws each element
endif()

if(NOT SKBUILD)
  add_executable(weightcast_cli main.cpp)
  set_target_properties(weightcast_cli PROPERTIES OUTPUT_NAME weightcast)
  target_link_libraries(weightcast_cli PRIVATE weightcast weightcast_command)
  if(WEIGHTCAST_HAS_MPI)
    target_link_libraries(weightcast_cli PRIVATE weightcast_mpi_command)
  else()
    target_sources(weightcast_cli PRIVATE no_mpi.cpp)
  endif()
endif()
