# The manual's sample family is compiled as it stands there.
set(manual ${PROJECT_SOURCE_DIR}/docs/command.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${manual})
file(READ ${manual} page)
string(REGEX MATCH "```cpp\n([^`]*)```" _ "${page}")
set(sample "${CMAKE_MATCH_1}")
file(CONFIGURE OUTPUT manual_sample.hpp CONTENT "@sample@" @ONLY)

weightcast_add_tests(model
  SOURCES adopt_test.cpp config_test.cpp family_test.cpp likeness_test.cpp qwen3_5_test.cpp
    scales_test.cpp sharding_test.cpp sizes_test.cpp
  LINK weightcast_model)
target_include_directories(model_test PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
