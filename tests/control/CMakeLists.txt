weightcast_add_tests(secret SOURCES secret_test.cpp LINK weightcast_control)

# cmake/symbols.map says why.
add_test(NAME control.exports_no_asio
  COMMAND ${CMAKE_NM} --dynamic --defined-only --demangle $<TARGET_FILE:weightcast>)
set_tests_properties(control.exports_no_asio PROPERTIES
  PASS_REGULAR_EXPRESSION "weightcast::Broadcaster" FAIL_REGULAR_EXPRESSION "asio(::|_)" TIMEOUT 60)
