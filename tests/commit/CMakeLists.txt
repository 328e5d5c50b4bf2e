weightcast_add_tests(commit OPTIMISED
  SOURCES
    guards_test.cpp hello_test.cpp membership_test.cpp protocol_test.cpp simulation_test.cpp
    simulation/cluster.cpp simulation/network.cpp simulation/rank.cpp simulation/referee.cpp
    simulation/schedule.cpp simulation/transfer.cpp
  LINK weightcast_commit)
