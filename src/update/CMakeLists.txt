weightcast_add_room(update
  SOURCES background.cpp binding.cpp broadcaster.cpp call.cpp crew.cpp forecast.cpp inspection.cpp
          job.cpp pending.cpp setup.cpp update.cpp
          meeting/admission.cpp meeting/assembly.cpp meeting/directory.cpp meeting/meeting.cpp
          pipeline/courier.cpp pipeline/deltas.cpp pipeline/neighbours.cpp pipeline/patch.cpp
          pipeline/pipeline.cpp pipeline/readiness.cpp pipeline/transfer.cpp pipeline/waves.cpp
          pipeline/wire.cpp reports/report.cpp reports/trace.cpp
          rollout/aliases.cpp rollout/digest_sums.cpp rollout/engine.cpp rollout/gate.cpp
          rollout/host_pages.cpp rollout/opening.cpp rollout/sleeper.cpp rollout/stash.cpp
          rollout/target.cpp rollout/twins.cpp rollout/unrounded.cpp
          trainer/feed.cpp trainer/reading.cpp trainer/scanner.cpp trainer/snapshot.cpp
          trainer/source.cpp
  OPTIMISE -O2
  ROOMS plan model protocol device control transport world layout
  USES torch nlohmann_json::nlohmann_json xxhash::xxhash)
target_compile_definitions(weightcast_update PRIVATE WEIGHTCAST_VERSION="${PROJECT_VERSION}")
weightcast_split_unit(weightcast_update "^(pipeline|rollout|trainer)/")
