# These tests run the model of examples/rl_loop.
if(NOT WEIGHTCAST_EXAMPLES)
  return()
endif()

weightcast_add_rank_tests(parity
  SOURCES job.cpp parity_test.cpp
  LINK rl_policy
  SUITES Parity Control RawWrite
  BACKENDS mpi
  RANKS 4
  THOROUGH Control)

weightcast_add_pytest(examples.rl_loop test_rl_loop.py ENV ${mpi_settings} OMP_NUM_THREADS=1
  PROPERTIES LABELS thorough)
