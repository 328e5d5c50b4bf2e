weightcast_add_tests(protocol OPTIMISED
  SOURCES
    guards_test.cpp hello_test.cpp membership_test.cpp protocol_test.cpp simulation_test.cpp
    pretend/cluster.cpp pretend/network.cpp pretend/rank.cpp pretend/referee.cpp
    pretend/schedule.cpp pretend/transfer.cpp
  LINK weightcast_protocol)
