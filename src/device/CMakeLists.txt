if(WEIGHTCAST_HAS_CUDA)
  set(gpu_half SOURCES cuda.cpp cuda_call.cpp cuda_digester.cpp cuda_ipc.cpp nvlink.cpp patch_calls.cpp
    table_pool.cpp
    USES CUDA::cudart ${CMAKE_DL_LIBS})
else()
  set(gpu_half SOURCES no_cuda.cpp no_patch_calls.cpp)
endif()
weightcast_add_component(device
  SOURCES device.cpp host_memory.cpp segment.cpp
  OPTIMISE -O2
  DEPENDS base kernels
  USES c10
  ${gpu_half})
