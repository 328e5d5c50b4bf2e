set(WEIGHTCAST_MPI AUTO CACHE STRING "Build the MPI transport, sync and doctor: AUTO, ON or OFF")
set(MPI_CXX_SKIP_MPICXX ON)
if(WEIGHTCAST_MPI STREQUAL ON)
  find_package(MPI REQUIRED COMPONENTS CXX)
  set(WEIGHTCAST_HAS_MPI ON)
elseif(WEIGHTCAST_MPI STREQUAL AUTO)
  find_package(MPI COMPONENTS CXX)
  set(WEIGHTCAST_HAS_MPI ${MPI_CXX_FOUND})
elseif(WEIGHTCAST_MPI STREQUAL OFF)
  set(WEIGHTCAST_HAS_MPI OFF)
else()
  message(FATAL_ERROR "WEIGHTCAST_MPI is '${WEIGHTCAST_MPI}'; it must be AUTO, ON or OFF")
endif()
if(NOT WEIGHTCAST_HAS_MPI)
  message(STATUS "weightcast: building without MPI (WEIGHTCAST_MPI is ${WEIGHTCAST_MPI}), and so "
    "without sync and doctor, and the examples and tests that mpirun launches")
endif()

find_package(Threads REQUIRED)
find_package(CLI11 QUIET)
find_package(nlohmann_json 3.11 QUIET)
find_package(spdlog QUIET)
# xxHash ships no CMake package. Its header holds the whole implementation.
find_path(XXHASH_INCLUDE_DIR xxhash.h)

set(missing)
if(NOT CLI11_FOUND)
  list(APPEND missing CLI11)
endif()
if(NOT nlohmann_json_FOUND)
  list(APPEND missing "nlohmann_json 3.11")
endif()
if(NOT spdlog_FOUND)
  list(APPEND missing spdlog)
endif()
if(NOT XXHASH_INCLUDE_DIR)
  list(APPEND missing xxHash)
endif()
if(missing)
  list(JOIN missing ", " missing)
  message(FATAL_ERROR
    "weightcast needs these C++ libraries, which were not found: ${missing}. Run one of these, or "
    "add the folder that has them to CMAKE_PREFIX_PATH:\n"
    "  apt-get install libcli11-dev nlohmann-json3-dev libspdlog-dev libxxhash-dev\n"
    "  dnf install cli11-devel json-devel spdlog-devel xxhash-devel\n"
    "  conda install -c conda-forge cli11 nlohmann_json spdlog xxhash\n")
endif()

add_library(xxhash::xxhash INTERFACE IMPORTED)
target_include_directories(xxhash::xxhash INTERFACE ${XXHASH_INCLUDE_DIR})
target_compile_definitions(xxhash::xxhash INTERFACE XXH_INLINE_ALL)

include(${CMAKE_CURRENT_LIST_DIR}/torch_targets.cmake)
