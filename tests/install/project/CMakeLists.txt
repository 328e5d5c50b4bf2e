# A user's project. The test copies it out of the checkout, with the example that it builds.
cmake_minimum_required(VERSION 3.25)
project(my_engine LANGUAGES CXX)

find_package(weightcast 0.1 REQUIRED)
add_executable(my_engine train_and_serve.cpp)
target_link_libraries(my_engine PRIVATE weightcast::weightcast)
