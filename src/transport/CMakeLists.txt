if(WEIGHTCAST_HAS_CUDA)
  set(gpu_half SOURCES gpu_context.cpp nccl.cpp nccl_communicator.cpp nccl_connection.cpp
    USES NCCL::nccl Threads::Threads)
else()
  set(gpu_half SOURCES no_gpu_context.cpp no_nccl.cpp)
endif()
if(WEIGHTCAST_HAS_UCX)
  set(ucx_half SOURCES ucx.cpp ucx_context.cpp ucx_library.cpp ucx_worker.cpp
    USES UCX::headers Threads::Threads ${CMAKE_DL_LIBS})
else()
  set(ucx_half SOURCES no_ucx.cpp)
endif()
weightcast_add_component(transport
  SOURCES among.cpp backend_driver.cpp common.cpp flows.cpp page_sender.cpp tcp.cpp
          threaded_connection.cpp torch.cpp
  OPTIMISE -O2
  DEPENDS base device control
  USES torch
  ${gpu_half} ${ucx_half})
