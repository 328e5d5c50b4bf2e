if(WEIGHTCAST_HAS_CUDA)
  set(gpu_half SOURCES nccl.cpp USES NCCL::nccl Threads::Threads)
else()
  set(gpu_half SOURCES no_nccl.cpp)
endif()
weightcast_add_room(transport
  SOURCES common.cpp mpi.cpp ROOMS base device control USES MPI::MPI_CXX ${gpu_half})
