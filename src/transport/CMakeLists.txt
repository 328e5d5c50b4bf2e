if(WEIGHTCAST_HAS_CUDA)
  set(gpu_half SOURCES nccl.cpp USES NCCL::nccl Threads::Threads)
else()
  set(gpu_half SOURCES no_nccl.cpp)
endif()
if(WEIGHTCAST_HAS_MPI)
  set(mpi_half SOURCES mpi.cpp USES MPI::MPI_CXX)
endif()
weightcast_add_room(transport
  SOURCES among.cpp common.cpp direct_carrier.cpp gloo.cpp staged_carrier.cpp torch.cpp
  OPTIMISE -O2
  ROOMS base device control
  USES torch
  ${mpi_half} ${gpu_half})

# gloo.cpp says why.
set(stand_ins ${CMAKE_CURRENT_BINARY_DIR}/stand_ins)
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT ${stand_ins}/gloo/${header}.h CONTENT "")
endforeach()
target_include_directories(weightcast_transport PRIVATE ${stand_ins})
