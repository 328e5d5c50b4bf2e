weightcast_add_room(update
  SOURCES assembly.cpp binding.cpp broadcaster.cpp courier.cpp digest_sums.cpp engine.cpp
          forecast.cpp gate.cpp host_pages.cpp inspection.cpp job.cpp neighbours.cpp opening.cpp pipeline.cpp reading.cpp transfer.cpp
          sleeper.cpp source.cpp stash.cpp target.cpp trace.cpp twins.cpp update.cpp wire.cpp
  ROOMS plan model protocol device control transport world layout
  USES torch nlohmann_json::nlohmann_json xxhash::xxhash)
