weightcast_add_tests(cli
  SOURCES diagnosis_test.cpp values_test.cpp LINK weightcast_mpi_command weightcast_base)

set(checkpoints ${CMAKE_CURRENT_BINARY_DIR}/checkpoints)

add_test(NAME cli.checkpoints
  COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/make_checkpoints.py ${checkpoints})
set_tests_properties(cli.checkpoints PROPERTIES FIXTURES_SETUP checkpoints TIMEOUT 300)

foreach(group bad_input doctor families faults fp8_checkpoints gpu layouts plan scale smollm2 sync)
  weightcast_add_pytest(cli.${group} test_${group}.py
    ENV ${mpi_settings} MPIRUN=${MPIEXEC_EXECUTABLE} CHECKPOINTS=${checkpoints}
    TIMEOUT 900)
endforeach()
set_tests_properties(cli.bad_input cli.doctor cli.families cli.faults cli.fp8_checkpoints cli.gpu
  cli.layouts cli.plan cli.sync PROPERTIES FIXTURES_REQUIRED checkpoints)
set_tests_properties(cli.bad_input cli.fp8_checkpoints cli.scale PROPERTIES LABELS thorough)
set_tests_properties(cli.families cli.layouts cli.smollm2 PROPERTIES LABELS slow)
set_tests_properties(cli.gpu PROPERTIES LABELS "gpu;slow" TIMEOUT 3600 PROCESSORS 5)
add_dependencies(gpu_tests weightcast_cli)

foreach(place gpu host)
  weightcast_add_pytest(cli.main_job.${place} test_main_job.py::test_on_the_${place}
    ENV ${mpi_settings} MPIRUN=${MPIEXEC_EXECUTABLE} PROPERTIES PROCESSORS 2)
endforeach()
set_tests_properties(cli.main_job.host PROPERTIES LABELS slow)
set_tests_properties(cli.main_job.gpu PROPERTIES LABELS "gpu;slow")
set_tests_properties(cli.gpu cli.main_job.gpu cli.main_job.host
  PROPERTIES REQUIRED_FILES $<TARGET_FILE:weightcast_cli>)
