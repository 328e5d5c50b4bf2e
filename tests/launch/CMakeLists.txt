find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)

function(weightcast_add_script_test test file)
  add_test(NAME launch.${test}
    COMMAND Python3::Interpreter -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/${file})
  set_tests_properties(launch.${test} PROPERTIES TIMEOUT 600 ${ARGN}
    ENVIRONMENT_MODIFICATION PATH=path_list_prepend:${PROJECT_BINARY_DIR}/bin)
endfunction()

weightcast_add_script_test(scripts test_scripts.py)
weightcast_add_script_test(jobs test_jobs.py)
weightcast_add_script_test(cluster.hosts test_cluster.py LABELS slow)

if(WEIGHTCAST_EXAMPLES)
  weightcast_add_rank_run(examples.train_and_serve train_and_serve 4 120 "*")
endif()
