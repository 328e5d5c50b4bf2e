weightcast_add_tests(base SOURCES codec_test.cpp name_set_test.cpp LINK weightcast_base)
