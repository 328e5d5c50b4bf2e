add_library(test_ranks OBJECT ranks.cpp)
target_include_directories(test_ranks
  PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_ranks PUBLIC MPI::MPI_CXX GTest::gmock GTest::gtest)

# A backend defines what backend.hpp and gpu.hpp declare, in an object library test_backend_<name>.
# With tcp, MPI only launches the ranks and keeps their tests in step: control goes over a store.
set(backends mpi tcp)
set(transports mpi torch)
if(WEIGHTCAST_HAS_UCX)
  list(APPEND backends ucx)
  list(APPEND transports ucx)
endif()
foreach(backend transport IN ZIP_LISTS backends transports)
  add_library(test_backend_${backend} OBJECT host_backend.cpp)
  target_compile_definitions(test_backend_${backend} PRIVATE HOST_TRANSPORT=${transport})
  target_link_libraries(test_backend_${backend} PRIVATE test_ranks torch)
  weightcast_compile_quickly(test_backend_${backend} torch)
endforeach()
target_link_libraries(test_backend_tcp INTERFACE no_dns)

# The double's functions are in the program itself, which exports them, so they win over the real
# libraries' even for calls from libweightcast.so.
if(WEIGHTCAST_HAS_CUDA)
  set(double backend.cpp communicator.cpp context.cpp cuda.cpp mesh.cpp nccl.cpp state.cpp stream.cpp
    timing.cpp)
  list(TRANSFORM double PREPEND gpu_double/)
  add_library(test_backend_nccl-double OBJECT ${double})
  target_link_libraries(test_backend_nccl-double PRIVATE test_ranks weightcast_device torch NCCL::nccl)
  weightcast_compile_as_one(test_backend_nccl-double)

  add_library(test_backend_gpu OBJECT gpu_backend.cpp)
  target_link_libraries(test_backend_gpu PRIVATE test_ranks weightcast_device torch NCCL::nccl)
  weightcast_compile_quickly(test_backend_gpu torch)
  list(APPEND backends nccl-double gpu)
endif()

add_custom_target(gpu_tests)  # what launch/test-gpu builds
set(WEIGHTCAST_TEST_BACKENDS ${backends} CACHE INTERNAL "")

# Tests that all ranks of a job run together. The sources are compiled once and linked with each
# backend, as the program <name>_<backend>_test. The target <name>_test builds them all.
#   RANKS       job sizes. CTest knows each run as <name>.<backend>.np<N>
#   TCP_RANKS  the same for the tcp backend, which runs only if it has some
#   UCX_RANKS   likewise for the ucx backend, whose runs get the label slow
#   GPU_RANKS   the same for a real GPU, under launch/test-gpu
#   SUITES      gives each of these suites its own run, as <name>.<Suite>.<backend>.np<N>
#               A suite that is not listed does not run.
#   GPU_SUITES  those of them that run on a real GPU
#   BACKENDS    only these, of those that the build has
#   THOROUGH    a regular expression for the names of the runs that get that label. All runs on a
#               backend after the first get it too.
#   TIMEOUT     seconds for a run, 180 by default
function(weightcast_add_rank_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "THOROUGH;TIMEOUT"
    "SOURCES;LINK;RANKS;TCP_RANKS;UCX_RANKS;GPU_RANKS;SUITES;GPU_SUITES;BACKENDS")
  if(NOT ARG_TIMEOUT)
    set(ARG_TIMEOUT 180)
  endif()
  add_library(${name}_cases OBJECT ${ARG_SOURCES})
  target_link_libraries(${name}_cases PUBLIC test_ranks ${ARG_LINK})
  weightcast_compile_quickly(${name}_cases ${ARG_LINK})
  add_custom_target(${name}_test)
  set(thorough "${ARG_THOROUGH}")

  foreach(backend IN LISTS WEIGHTCAST_TEST_BACKENDS)
    set(sizes ${ARG_RANKS})
    set(suites ${ARG_SUITES})
    set(labels "")
    if(backend STREQUAL tcp)
      set(sizes ${ARG_TCP_RANKS})
    elseif(backend STREQUAL ucx)
      set(sizes ${ARG_UCX_RANKS})
      set(labels slow)
    elseif(backend STREQUAL gpu)
      set(sizes ${ARG_GPU_RANKS})
      set(suites ${ARG_GPU_SUITES})
      set(labels gpu slow)
    endif()
    if(NOT sizes OR (ARG_BACKENDS AND NOT backend IN_LIST ARG_BACKENDS))
      continue()
    endif()
    set(program ${name}_${backend}_test)
    add_executable(${program})
    target_link_libraries(${program} PRIVATE ${name}_cases test_ranks test_backend_${backend})
    set_target_properties(${program} PROPERTIES ENABLE_EXPORTS ON)
    add_dependencies(${name}_test ${program})
    if(backend STREQUAL gpu)
      add_dependencies(gpu_tests ${program})
    endif()

    foreach(ranks IN LISTS sizes)
      set(tests ${name}.${backend}.np${ranks})
      set(filters *)
      if(suites)
        list(TRANSFORM suites REPLACE .+ "${name}.\\0.${backend}.np${ranks}" OUTPUT_VARIABLE tests)
        list(TRANSFORM suites REPLACE .+ "\\0.*:*/\\0.*" OUTPUT_VARIABLE filters)
      endif()
      foreach(test filter IN ZIP_LISTS tests filters)
        weightcast_add_rank_run(${test} ${program} ${ranks} ${ARG_TIMEOUT} ${filter} ${labels})
        if(thorough AND test MATCHES "${thorough}" AND NOT labels)
          set_tests_properties(${test} PROPERTIES LABELS thorough)
        endif()
      endforeach()
    endforeach()
    set(thorough .)
  endforeach()
endfunction()

# Further arguments are the test's labels.
function(weightcast_add_rank_run test program ranks timeout filter)
  add_test(NAME ${test}
    COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} $<TARGET_FILE:${program}>
            --gtest_filter=${filter})
  weightcast_time_limit(limit ${timeout})
  set_tests_properties(${test} PROPERTIES
    TIMEOUT ${limit} LABELS "${ARGN}" ENVIRONMENT "${mpi_settings};OMP_NUM_THREADS=1")
endfunction()

if(WEIGHTCAST_HAS_CUDA)
  weightcast_add_rank_tests(double SOURCES gpu_double/double_test.cpp
    LINK weightcast_kernels NCCL::nccl BACKENDS nccl-double RANKS 2)
endif()
