add_library(rl_policy STATIC engine.cpp learner.cpp policy.cpp)
weightcast_compile_as_one(rl_policy)
target_include_directories(rl_policy PUBLIC .)
target_link_libraries(rl_policy PUBLIC weightcast::weightcast)

add_executable(rl_loop main.cpp)
target_link_libraries(rl_loop PRIVATE rl_policy)
