weightcast_add_room(protocol SOURCES coordinator.cpp fault.cpp hello.cpp member.cpp ROOMS base)
