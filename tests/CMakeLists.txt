find_package(GTest REQUIRED)
include(GoogleTest)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
# Optimising the tests further takes longer than it saves. The library keeps its own level.
add_compile_options(-O1)

# For programs that connect to a store.
add_library(no_dns INTERFACE)
target_sources(no_dns INTERFACE support/no_dns.cpp)
target_link_libraries(no_dns INTERFACE ${CMAKE_DL_LIBS})

function(weightcast_add_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "SOURCES;LINK")
  add_executable(${name}_test ${ARG_SOURCES})
  target_include_directories(${name}_test
    PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name}_test PRIVATE ${ARG_LINK} GTest::gmock GTest::gtest)
endfunction()

# Tests that run in one process. Each is known to CTest as <name>.<Suite>.<Case>.
function(weightcast_add_tests name)
  weightcast_add_test_program(${name} ${ARGN})
  target_link_libraries(${name}_test PRIVATE GTest::gtest_main)
  gtest_discover_tests(${name}_test
    TEST_PREFIX ${name}. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 120)
endfunction()

foreach(folder base plan model protocol kernels world layout checkpoint fuzz)
  add_subdirectory(${folder})
endforeach()

if(WEIGHTCAST_PYTHON)
  add_subdirectory(python)
endif()

# These need mpirun or the command.
if(WEIGHTCAST_HAS_MPI)
  foreach(folder support device transport update cli launch parity benchmarks soak)
    add_subdirectory(${folder})
  endforeach()
endif()

if(WEIGHTCAST_HAS_MPI AND WEIGHTCAST_PYTHON)
  add_subdirectory(docs)
  add_subdirectory(install)
endif()

add_subdirectory(endurance)
