weightcast_add_rank_tests(device SOURCES device_test.cpp LINK weightcast_device torch
  RANKS 1 GPU_RANKS 1)

if(WEIGHTCAST_HAS_CUDA)
  weightcast_add_rank_tests(cuda SOURCES cuda_test.cpp LINK weightcast_device NCCL::nccl
    BACKENDS nccl-double RANKS 1)
endif()
