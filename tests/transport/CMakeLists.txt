add_library(stand_in_backend OBJECT stand_in_backend.cpp)
add_library(transport_support STATIC store_connector.cpp $<TARGET_OBJECTS:stand_in_backend>)
foreach(target stand_in_backend transport_support)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${target} PUBLIC weightcast_mpi PRIVATE torch MPI::MPI_CXX GTest::gtest)
  weightcast_compile_quickly(${target} torch)
endforeach()
target_link_libraries(transport_support INTERFACE c10)

weightcast_add_rank_tests(transport SOURCES transport_test.cpp LINK transport_support
  RANKS 2 3 5 TCP_RANKS 2 5 UCX_RANKS 3 GPU_RANKS 2 3)
weightcast_add_rank_tests(mpi_channel SOURCES mpi_channel_test.cpp LINK weightcast_mpi
  BACKENDS mpi RANKS 3)

foreach(kind host coalescing plain)
  set(test transport.stand-in-backend.${kind}.np3)
  weightcast_add_rank_run(${test} transport_tcp_test 3 180 "*")
  set_property(TEST ${test} APPEND PROPERTY ENVIRONMENT WEIGHTCAST_TEST_BACKEND=${kind})
endforeach()

if(WEIGHTCAST_HAS_UCX)
  # This run uses shared memory, since its ranks are on one host.
  set_tests_properties(transport.ucx.np3 PROPERTIES LABELS "")
  weightcast_add_rank_run(transport.ucx-over-tcp.np3 transport_ucx_test 3 180 "*" slow)
  set_property(TEST transport.ucx-over-tcp.np3 APPEND PROPERTY ENVIRONMENT UCX_TLS=tcp)

  weightcast_add_tests(ucx_loading
    SOURCES ucx_loading_test.cpp ${PROJECT_SOURCE_DIR}/src/transport/ucx_library.cpp
    LINK weightcast_base UCX::headers ${CMAKE_DL_LIBS})
  file(CONFIGURE OUTPUT handle_crashes/ucx.conf CONTENT "UCX_HANDLE_ERRORS=bt\n")
  target_compile_definitions(ucx_loading_test
    PRIVATE HANDLE_CRASHES_DIR="${CMAKE_CURRENT_BINARY_DIR}/handle_crashes")
endif()

if(WEIGHTCAST_HAS_CUDA)
  weightcast_add_rank_tests(nccl SOURCES nccl_test.cpp LINK transport_support NCCL::nccl
    BACKENDS nccl-double RANKS 3)
  weightcast_add_tests(real_nccl SOURCES real_nccl_test.cpp
    LINK weightcast_transport NCCL::nccl ${CMAKE_DL_LIBS})
endif()

weightcast_add_tests(torch_backend SOURCES torch_backend_test.cpp $<TARGET_OBJECTS:stand_in_backend>
  LINK weightcast)
weightcast_add_tests(progress_thread SOURCES progress_thread_test.cpp LINK weightcast)

weightcast_add_tests(page_sender SOURCES page_sender_test.cpp LINK weightcast_transport)
