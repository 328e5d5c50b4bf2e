weightcast_add_tests(membership
  SOURCES
    admission_test.cpp join_service_test.cpp member_list_test.cpp packing_test.cpp seating_test.cpp
    topology_test.cpp
  LINK weightcast_membership)
