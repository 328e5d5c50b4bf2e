weightcast_add_room(update
  SOURCES admission.cpp assembly.cpp binding.cpp broadcaster.cpp call.cpp courier.cpp crew.cpp
          deltas.cpp digest_sums.cpp directory.cpp engine.cpp feed.cpp forecast.cpp gate.cpp host_pages.cpp
          inspection.cpp job.cpp meeting.cpp neighbours.cpp opening.cpp patch.cpp pending.cpp pipeline.cpp
          reading.cpp report.cpp setup.cpp sleeper.cpp source.cpp stash.cpp target.cpp trace.cpp
          transfer.cpp twins.cpp update.cpp wire.cpp
  ROOMS plan model protocol device control transport world layout
  USES torch nlohmann_json::nlohmann_json xxhash::xxhash)
set_property(SOURCE setup.cpp PROPERTY COMPILE_DEFINITIONS WEIGHTCAST_VERSION="${PROJECT_VERSION}")
target_precompile_headers(weightcast_update PRIVATE <ATen/core/Tensor.h>)
