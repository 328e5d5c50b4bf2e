weightcast_add_rank_tests(transport SOURCES transport_test.cpp LINK weightcast_transport RANKS 2 3 5)

if(WEIGHTCAST_HAS_CUDA)
  weightcast_add_rank_tests(nccl SOURCES nccl_test.cpp LINK weightcast_transport NCCL::nccl
    BACKENDS nccl-double RANKS 3)
  weightcast_add_tests(real_nccl SOURCES real_nccl_test.cpp
    LINK weightcast_transport NCCL::nccl ${CMAKE_DL_LIBS})
endif()
