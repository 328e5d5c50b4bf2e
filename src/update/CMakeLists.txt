weightcast_add_room(update
  SOURCES assembly.cpp binding.cpp broadcaster.cpp courier.cpp engine.cpp forecast.cpp gate.cpp
          job.cpp pipeline.cpp source.cpp target.cpp update.cpp
  ROOMS plan model protocol device control transport world layout
  USES torch xxhash::xxhash)
