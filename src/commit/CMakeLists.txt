weightcast_add_room(commit
  SOURCES coordinator.cpp fault.cpp guards.cpp hello.cpp stats_collector.cpp participant.cpp membership.cpp
          messages.cpp team.cpp vote.cpp failure_detector.cpp
  OPTIMISE -O1
  ROOMS base build_id)
