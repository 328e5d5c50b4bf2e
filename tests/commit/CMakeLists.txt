weightcast_add_tests(commit OPTIMISED
  SOURCES
    elasticity_test.cpp guards_test.cpp protocol_test.cpp servers_test.cpp simulation_test.cpp
    simulation/blame.cpp simulation/cluster.cpp simulation/healing.cpp simulation/join.cpp
    simulation/network.cpp simulation/rank.cpp simulation/referee.cpp simulation/schedule.cpp
    simulation/servers.cpp simulation/transfer.cpp
  LINK weightcast_commit)
