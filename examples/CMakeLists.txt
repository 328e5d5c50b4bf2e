if(NOT WEIGHTCAST_HAS_MPI)
  return()
endif()

# The examples leave their arithmetic to torch, so optimising them further only slows the build.
add_compile_options($<$<CONFIG:Release>:-O1>)

add_executable(train_and_serve train_and_serve.cpp)
target_link_libraries(train_and_serve PRIVATE weightcast::weightcast)

add_subdirectory(rl_loop)
