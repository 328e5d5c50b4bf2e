# With a glob's own CONFIGURE_DEPENDS, Ninja would never find the build up to date.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs)
file(GLOB pages ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
add_custom_command(OUTPUT samples.cpp DEPENDS samples.py ${pages}
  COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/samples.py samples.cpp VERBATIM)
add_library(docs_samples OBJECT samples.cpp)
target_include_directories(docs_samples PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(docs_samples PRIVATE weightcast)
target_compile_options(docs_samples PRIVATE -O0 -Wno-shadow -Wno-unused)

weightcast_add_python_test(docs test_manual.py
  OPTIONS -o pythonpath=${PROJECT_SOURCE_DIR}/tests/python)
