add_executable(soak_worker worker.cpp)
target_include_directories(soak_worker PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(soak_worker PRIVATE weightcast no_dns)

foreach(name few full links)
  weightcast_add_pytest(soak.${name} test_${name}.py OPTIONS -s
    ENV ${mpi_settings} SOAK_WORKER=$<TARGET_FILE:soak_worker>)
endforeach()
set_tests_properties(soak.few PROPERTIES LABELS thorough)
set_tests_properties(soak.full PROPERTIES TIMEOUT 3600 LABELS slow)
set_tests_properties(soak.links PROPERTIES LABELS slow)
