weightcast_add_tests(plan
  SOURCES bucket_size_test.cpp coverage_test.cpp property_test.cpp traffic_test.cpp
  LINK weightcast_plan)
