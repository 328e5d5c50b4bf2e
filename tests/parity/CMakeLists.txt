# These tests run the model of examples/rl_loop.
if(NOT WEIGHTCAST_EXAMPLES)
  return()
endif()

weightcast_add_rank_tests(parity
  SOURCES job.cpp parity_test.cpp
  LINK rl_policy
  SUITES Parity Control RawWrite
  BACKENDS mpi
  RANKS 4)

find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
add_test(NAME examples.rl_loop
  COMMAND Python3::Interpreter -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR})
get_test_property(parity.Parity.mpi.np4 ENVIRONMENT environment)
set_tests_properties(examples.rl_loop PROPERTIES TIMEOUT 600 ENVIRONMENT "${environment}"
  ENVIRONMENT_MODIFICATION PATH=path_list_prepend:${PROJECT_BINARY_DIR}/bin)
