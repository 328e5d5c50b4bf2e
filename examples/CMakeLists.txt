if(NOT WEIGHTCAST_HAS_MPI)
  return()
endif()

add_executable(train_and_serve train_and_serve.cpp)
target_link_libraries(train_and_serve PRIVATE weightcast::weightcast)

add_subdirectory(rl_loop)
