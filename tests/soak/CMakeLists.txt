find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)

add_executable(soak_worker worker.cpp)
target_include_directories(soak_worker PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(soak_worker PRIVATE weightcast no_dns)

foreach(size few full)
  add_test(NAME soak.${size}
    COMMAND ${CMAKE_COMMAND} -E env SOAK_WORKER=$<TARGET_FILE:soak_worker>
      ${Python3_EXECUTABLE} -B -m pytest -q -s -p no:cacheprovider
      ${CMAKE_CURRENT_SOURCE_DIR}/test_${size}.py)
endforeach()
set_tests_properties(soak.few PROPERTIES TIMEOUT 600)
set_tests_properties(soak.full PROPERTIES TIMEOUT 3600 LABELS slow)
