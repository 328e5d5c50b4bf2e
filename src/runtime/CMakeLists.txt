weightcast_add_component(runtime
  SOURCES background.cpp broadcaster.cpp call.cpp epoch_state.cpp fleet_changes.cpp forecast.cpp
          group.cpp job.cpp join.cpp lease.cpp pending.cpp phase_work.cpp progress_thread.cpp
          server_pool.cpp setup.cpp update.cpp verifier.cpp
          pipeline/deltas.cpp pipeline/gpu_patches.cpp pipeline/patcher.cpp
          pipeline/local_peers.cpp pipeline/packer.cpp pipeline/pipeline.cpp pipeline/readiness.cpp
          pipeline/tensor_slots.cpp pipeline/transfer.cpp pipeline/waves.cpp pipeline/wire.cpp
          reports/report.cpp reports/trace.cpp
  OPTIMISE -O2
  DEPENDS model commit transport rendezvous receiver
  USES torch nlohmann_json::nlohmann_json)
target_compile_definitions(weightcast_runtime PRIVATE WEIGHTCAST_VERSION="${PROJECT_VERSION}")
