find_package(GTest REQUIRED)
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
include(GoogleTest)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
# Optimising the tests further takes longer than it saves. The library keeps its own level.
add_compile_options(-O1)

# conda's torch names protobuf, and protobuf names about 80 Abseil libraries. No program here calls
# them, and trying each would be two thirds of every link.
if(TARGET protobuf::libprotobuf)
  set_property(TARGET protobuf::libprotobuf PROPERTY INTERFACE_LINK_LIBRARIES "")
endif()

# Sets `variable` to a test's time limit. Sanitizers make tests several times slower.
function(weightcast_time_limit variable seconds)
  if(CMAKE_BUILD_TYPE STREQUAL Sanitize)
    math(EXPR seconds "5 * ${seconds}")
  endif()
  set(${variable} ${seconds} PARENT_SCOPE)
endfunction()

# For programs that connect to a store.
add_library(no_dns_object OBJECT support/no_dns.cpp)
add_library(no_dns INTERFACE)
target_sources(no_dns INTERFACE $<TARGET_OBJECTS:no_dns_object>)
target_link_libraries(no_dns INTERFACE ${CMAKE_DL_LIBS})

# The precompiled header that tests with tensors share. g++ accepts it only if these flags match.
set(header_flags -fPIC -pthread)
file(CONFIGURE OUTPUT test_headers.cpp CONTENT "")
add_library(test_headers OBJECT ${CMAKE_CURRENT_BINARY_DIR}/test_headers.cpp)
target_precompile_headers(test_headers PRIVATE <ATen/core/Tensor.h> <gmock/gmock.h>)
target_link_libraries(test_headers PRIVATE torch GTest::gmock)
target_compile_options(test_headers PRIVATE ${header_flags})
weightcast_optimise_less(test_headers -O0)

# Compiles a target's test code as one unit and without optimisation. Further arguments are what it
# links, and it gets the precompiled header if they bring torch's headers.
function(weightcast_compile_quickly target)
  weightcast_compile_as_one(${target})
  weightcast_optimise_less(${target} -O0)
  if(";${ARGN};" MATCHES ";(torch|weightcast|update_support|rl_policy);")
    target_precompile_headers(${target} REUSE_FROM test_headers)
    target_link_libraries(${target} PRIVATE GTest::gmock)
    target_compile_options(${target} PRIVATE ${header_flags})
  endif()
endfunction()

#   OPTIMISED  keeps -O1, for tests that spend their time in their own loops
function(weightcast_add_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "OPTIMISED" "" "SOURCES;LINK")
  add_executable(${name}_test ${ARG_SOURCES})
  target_include_directories(${name}_test
    PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name}_test PRIVATE ${ARG_LINK} GTest::gmock GTest::gtest)
  if(ARG_OPTIMISED)
    weightcast_compile_as_one(${name}_test)
  else()
    weightcast_compile_quickly(${name}_test ${ARG_LINK})
  endif()
endfunction()

# Tests that run in one process. Each is known to CTest as <name>.<Suite>.<Case>.
function(weightcast_add_tests name)
  weightcast_add_test_program(${name} ${ARGN})
  target_link_libraries(${name}_test PRIVATE GTest::gtest_main)
  weightcast_time_limit(limit 120)
  gtest_discover_tests(${name}_test
    TEST_PREFIX ${name}. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT ${limit})
endfunction()

# Lets mpirun run as any user, on any number of cores, over shared memory alone.
set(mpi_settings
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe PRTE_MCA_hwloc_default_binding_policy=none
  OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm UCX_NET_DEVICES=lo)

# Runs pytest on a file or a folder, with the built programs on PATH.
#   PYTHON      another interpreter than the build's
#   ENV         arguments for `cmake -E env`
#   OPTIONS     pytest's
#   TIMEOUT     in seconds, 600 by default
#   PROPERTIES  the test's
function(weightcast_add_pytest test path)
  cmake_parse_arguments(PARSE_ARGV 2 ARG "" "PYTHON;TIMEOUT" "ENV;OPTIONS;PROPERTIES")
  if(NOT ARG_PYTHON)
    set(ARG_PYTHON ${Python3_EXECUTABLE})
  endif()
  if(NOT ARG_TIMEOUT)
    set(ARG_TIMEOUT 600)
  endif()
  weightcast_time_limit(limit ${ARG_TIMEOUT})
  add_test(NAME ${test}
    COMMAND ${CMAKE_COMMAND} -E env --modify PATH=path_list_prepend:${PROJECT_BINARY_DIR}/bin ${ARG_ENV}
      ${ARG_PYTHON} -B -m pytest -q -p no:cacheprovider ${ARG_OPTIONS} ${CMAKE_CURRENT_SOURCE_DIR}/${path})
  # These are the longest tests, and the cost makes CTest start them first.
  set_tests_properties(${test} PROPERTIES TIMEOUT ${limit} COST 100 ${ARG_PROPERTIES})
endfunction()

if(WEIGHTCAST_HAS_MPI)
  add_subdirectory(support)
endif()

foreach(folder base plan model membership commit kernels control rendezvous layout checkpoint fuzz)
  add_subdirectory(${folder})
endforeach()

if(WEIGHTCAST_PYTHON)
  add_subdirectory(python)
endif()

# These need mpirun or the command.
if(WEIGHTCAST_HAS_MPI)
  foreach(folder device transport update cli launch parity benchmarks soak)
    add_subdirectory(${folder})
  endforeach()
endif()

if(WEIGHTCAST_HAS_MPI AND WEIGHTCAST_PYTHON)
  add_subdirectory(docs)
  add_subdirectory(install)
endif()

add_subdirectory(endurance)
