weightcast_add_tests(base
  SOURCES codec_test.cpp log_test.cpp name_set_test.cpp LINK weightcast_base spdlog::headers)

weightcast_add_pytest(base.build_id test_build_id.py ENV CMAKE=${CMAKE_COMMAND})
