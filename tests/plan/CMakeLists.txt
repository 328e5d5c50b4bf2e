weightcast_add_tests(plan OPTIMISED
  SOURCES bucket_size_test.cpp coverage_test.cpp links_test.cpp names_test.cpp player.cpp
          property_test.cpp rotations_test.cpp scenario.cpp timing_test.cpp traffic_test.cpp
  LINK weightcast_plan)
