weightcast_add_rank_tests(transport SOURCES transport_test.cpp LINK weightcast_transport RANKS 2 3 5)
