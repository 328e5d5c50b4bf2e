add_library(transport_support STATIC torch_wire.cpp)
target_include_directories(transport_support PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(transport_support PUBLIC weightcast_rendezvous PRIVATE torch MPI::MPI_CXX GTest::gtest)
weightcast_compile_quickly(transport_support torch)

weightcast_add_rank_tests(transport SOURCES transport_test.cpp LINK transport_support
  RANKS 2 3 5 GLOO_RANKS 2 5 GPU_RANKS 2 3)
weightcast_add_rank_tests(mpi_channel SOURCES mpi_channel_test.cpp LINK weightcast_control
  BACKENDS mpi RANKS 3)

foreach(kind coalescing plain)
  set(test transport.device-double.${kind}.np3)
  weightcast_add_rank_run(${test} transport_gloo_test 3 180 "*")
  set_property(TEST ${test} APPEND PROPERTY ENVIRONMENT WEIGHTCAST_TEST_DEVICE_DOUBLE=${kind})
endforeach()

if(WEIGHTCAST_HAS_CUDA)
  weightcast_add_rank_tests(nccl SOURCES nccl_test.cpp LINK transport_support NCCL::nccl
    BACKENDS nccl-double RANKS 3)
  weightcast_add_tests(real_nccl SOURCES real_nccl_test.cpp
    LINK weightcast_transport NCCL::nccl ${CMAKE_DL_LIBS})
endif()

weightcast_add_tests(progress_thread SOURCES progress_thread_test.cpp LINK weightcast)
