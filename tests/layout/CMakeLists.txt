weightcast_add_tests(layout
  SOURCES formula_test.cpp overlap_test.cpp property_test.cpp rule_test.cpp
  LINK weightcast_layout torch)
