weightcast_add_tests(protocol SOURCES hello_test.cpp protocol_test.cpp LINK weightcast_protocol)
