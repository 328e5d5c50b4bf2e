weightcast_add_rank_tests(device SOURCES device_test.cpp kernels_test.cpp
  LINK weightcast_device torch RANKS 1 GPU_RANKS 1)
# The double runs no ATen operator.
weightcast_add_rank_tests(layout_kernels SOURCES layout_kernels_test.cpp
  LINK weightcast_layout torch BACKENDS mpi gpu RANKS 1 GPU_RANKS 1)

if(WEIGHTCAST_HAS_CUDA)
  weightcast_add_rank_tests(cuda SOURCES cuda_test.cpp LINK weightcast_device NCCL::nccl
    BACKENDS nccl-double RANKS 1)
endif()
