if(WEIGHTCAST_HAS_CUDA)
  set(gpu_half SOURCES nccl.cpp nccl_communicator.cpp nccl_connection.cpp
    USES NCCL::nccl Threads::Threads)
else()
  set(gpu_half SOURCES no_nccl.cpp)
endif()
if(WEIGHTCAST_HAS_MPI)
  set(mpi_half SOURCES mpi.cpp USES MPI::MPI_CXX)
endif()
weightcast_add_component(transport
  SOURCES among.cpp backend_driver.cpp common.cpp flows.cpp tcp.cpp torch.cpp
  OPTIMISE -O2
  DEPENDS base device control
  USES torch
  ${mpi_half} ${gpu_half})
