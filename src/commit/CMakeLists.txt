weightcast_add_component(commit
  SOURCES call_matcher.cpp coordinator.cpp coordinator_faults.cpp coordinator_orders.cpp
          failure_detector.cpp guards.cpp participant.cpp rank_protocol.cpp stats_collector.cpp
          vote.cpp
  OPTIMISE -O2
  DEPENDS build_id membership)
