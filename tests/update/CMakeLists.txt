add_library(update_support STATIC peer.cpp tapped_world.cpp values.cpp)
target_include_directories(update_support PRIVATE $<TARGET_PROPERTY:test_ranks,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(update_support PUBLIC weightcast GTest::gtest)
weightcast_compile_as_one(update_support)

weightcast_add_rank_tests(update
  SOURCES generation_test.cpp property_test.cpp
  LINK update_support
  SUITES Generation Property
  RANKS 2 3 5
  TCP_RANKS 3
  UCX_RANKS 3
  GPU_SUITES Generation
  GPU_RANKS 3
  THOROUGH Property.mpi.np5)

weightcast_add_rank_tests(faults
  SOURCES agreement_test.cpp bucket_test.cpp deadline_test.cpp
  LINK update_support
  SUITES Agreement Buckets Deadline Sharding Streams
  RANKS 6
  TCP_RANKS 6
  UCX_RANKS 6)

weightcast_add_rank_tests(engine
  SOURCES check_test.cpp quantised_test.cpp reload_test.cpp sleep_test.cpp
  LINK update_support
  SUITES Allocators Check Quantised Reload Sleep
  RANKS 4
  TCP_RANKS 4
  UCX_RANKS 4
  GPU_SUITES Allocators Check Quantised
  GPU_RANKS 4)
weightcast_add_rank_run(engine.Sequences.mpi.np1 engine_mpi_test 1 180 "Sequences.*" thorough)

weightcast_add_rank_tests(deltas
  SOURCES delta_test.cpp quantised_delta_test.cpp
  LINK update_support
  RANKS 4
  TCP_RANKS 4
  UCX_RANKS 4)

weightcast_add_rank_tests(trainer
  SOURCES driving_test.cpp source_test.cpp
  LINK update_support
  RANKS 4
  TCP_RANKS 4
  UCX_RANKS 4)

weightcast_add_rank_tests(staging
  SOURCES async_test.cpp checksum_test.cpp staged_loading_test.cpp staging_test.cpp
  LINK update_support
  RANKS 3
  TCP_RANKS 3
  UCX_RANKS 3)

weightcast_add_rank_tests(guards
  SOURCES guard_test.cpp
  LINK update_support
  RANKS 3
  GPU_RANKS 3)

weightcast_add_rank_tests(survival
  SOURCES reports_test.cpp survival_test.cpp
  LINK update_support nlohmann_json::nlohmann_json
  RANKS 6
  TCP_RANKS 6
  UCX_RANKS 6)

weightcast_add_rank_tests(colocation
  SOURCES colocation_test.cpp
  LINK update_support
  BACKENDS mpi nccl-double
  RANKS 2 4)

if(WEIGHTCAST_HAS_CUDA)
  weightcast_add_rank_tests(rotation
    SOURCES rotation_test.cpp
    LINK update_support
    BACKENDS nccl-double
    RANKS 7)

  weightcast_add_rank_tests(gpu_hazard
    SOURCES gpu_hazard_test.cpp
    LINK update_support NCCL::nccl
    BACKENDS nccl-double
    RANKS 3)

  weightcast_add_rank_tests(gpu_failure
    SOURCES gpu_failure_test.cpp
    LINK update_support NCCL::nccl
    BACKENDS nccl-double
    RANKS 3
    THOROUGH .
    TIMEOUT 600)  # its thousands of short waits take 15 times as long on a busy machine
  target_link_libraries(gpu_failure_nccl-double_test PRIVATE no_dns)
endif()

if(WEIGHTCAST_HAS_UCX)
  set_tests_properties(update.Generation.ucx.np3 PROPERTIES LABELS thorough)
endif()

if(WEIGHTCAST_HAS_CUDA AND WEIGHTCAST_HAS_UCX)
  weightcast_add_rank_tests(ucx_gpu
    SOURCES ucx_gpu_test.cpp
    LINK update_support
    BACKENDS nccl-double gpu
    SUITES UcxOnGpus UcxOnTheDouble
    RANKS 4
    GPU_SUITES UcxOnGpus
    GPU_RANKS 4)
  target_sources(ucx_gpu_nccl-double_test PRIVATE ucx_stand_in.cpp)
endif()
