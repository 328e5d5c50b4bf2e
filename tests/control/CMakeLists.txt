weightcast_add_tests(secret SOURCES secret_test.cpp LINK weightcast_control)
