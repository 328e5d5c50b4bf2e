weightcast_add_room(protocol
  SOURCES coordinator.cpp fault.cpp guards.cpp hello.cpp ledger.cpp member.cpp membership.cpp
          messages.cpp team.cpp vote.cpp watch.cpp
  OPTIMISE -O1
  ROOMS base build_id)
