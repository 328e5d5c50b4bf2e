weightcast_add_component(plan
  SOURCES verify_plan.cpp boxes.cpp bucket_size.cpp buckets.cpp encoded_pieces.cpp encoding.cpp
          rank_schedule.cpp links.cpp names.cpp pieces.cpp plan.cpp probes.cpp quantisable.cpp
          rails.cpp recipe.cpp roster.cpp rotations.cpp rounds.cpp streams.cpp routes.cpp timing.cpp
          traffic.cpp unavoidable.cpp untrained.cpp waves.cpp
  DEPENDS base)
