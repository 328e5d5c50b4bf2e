add_executable(soak_worker worker.cpp)
target_include_directories(soak_worker PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(soak_worker PRIVATE weightcast no_dns)

foreach(size few full)
  weightcast_add_pytest(soak.${size} test_${size}.py OPTIONS -s
    ENV ${mpi_settings} SOAK_WORKER=$<TARGET_FILE:soak_worker>)
endforeach()
set_tests_properties(soak.full PROPERTIES TIMEOUT 3600 LABELS slow)
