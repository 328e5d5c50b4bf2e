weightcast_add_rank_tests(device SOURCES device_test.cpp host_memory_test.cpp kernels_test.cpp
  LINK weightcast_device torch RANKS 1 GPU_RANKS 1)
if(WEIGHTCAST_HAS_CUDA)
  set(against_cuda SOURCES conversions_test.cpp LINK CUDA::cudart)
endif()
weightcast_add_rank_tests(layout_kernels SOURCES layout_kernels_test.cpp
  LINK weightcast_layout torch BACKENDS mpi nccl-double gpu RANKS 1 GPU_RANKS 1 ${against_cuda})

if(WEIGHTCAST_HAS_CUDA)
  weightcast_add_rank_tests(cuda SOURCES cuda_test.cpp LINK weightcast_device NCCL::nccl
    BACKENDS nccl-double RANKS 1)
  # The program loads it first, so the library's dlopen finds it by its soname.
  add_library(nvml_stand_in SHARED nvml_stand_in.cpp)
  set_target_properties(nvml_stand_in PROPERTIES
    OUTPUT_NAME nvidia-ml SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(cuda_nccl-double_test PRIVATE -Wl,--no-as-needed nvml_stand_in)
endif()
