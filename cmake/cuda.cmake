# Looks for the CUDA toolkit and NCCL, as WEIGHTCAST_CUDA asks. If WEIGHTCAST_HAS_CUDA comes out
# true, the CUDA language is enabled, and there are targets CUDA::cudart and NCCL::nccl.

if(NOT WEIGHTCAST_CUDA MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "WEIGHTCAST_CUDA is '${WEIGHTCAST_CUDA}'; it must be AUTO, ON or OFF")
endif()

# Sets `obstacle` to what stands in the way of a CUDA build, or to nothing.
function(weightcast_find_cuda obstacle)
  if(DEFINED ENV{CUDACXX})
    get_filename_component(nvcc $ENV{CUDACXX} PROGRAM)
  elseif(CMAKE_CUDA_COMPILER)
    set(nvcc ${CMAKE_CUDA_COMPILER})
  else()
    find_program(nvcc nvcc NO_CACHE PATH_SUFFIXES bin
      HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH
      PATHS /usr/local/cuda)
  endif()
  if(NOT nvcc)
    set(${obstacle} "nvcc was not found; put it on PATH, or set CUDAToolkit_ROOT" PARENT_SCOPE)
    return()
  endif()

  # The library and torch share one CUDA runtime. Of two, the newer may find no GPU under the driver.
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(WEIGHTCAST_TORCH_CUDA AND banner MATCHES "release ([0-9]+)[.][0-9]+")
    if(NOT CMAKE_MATCH_1 EQUAL WEIGHTCAST_TORCH_CUDA)
      message(FATAL_ERROR "${nvcc} is of CUDA ${CMAKE_MATCH_1}, but torch was built for CUDA "
        "${WEIGHTCAST_TORCH_CUDA}. Set CUDAToolkit_ROOT to a toolkit of CUDA "
        "${WEIGHTCAST_TORCH_CUDA}, install a torch for CUDA ${CMAKE_MATCH_1}, or set "
        "WEIGHTCAST_CUDA to OFF.")
    endif()
  endif()

  # The quantising kernel has more than 4 KiB of arguments.
  if(banner MATCHES "release ([0-9]+[.][0-9]+)" AND CMAKE_MATCH_1 VERSION_LESS 12.1)
    set(${obstacle} "${nvcc} is of CUDA ${CMAKE_MATCH_1}; set CUDAToolkit_ROOT to 12.1 or later"
      PARENT_SCOPE)
    return()
  endif()

  # A pip torch brings its own NCCL, which is the one to use: a process can load only one. Its
  # wheel has no unversioned library.
  cmake_path(GET nvcc PARENT_PATH toolkit)
  set(roots ${NCCL_ROOT} $ENV{NCCL_ROOT} ${TORCH_INSTALL_PREFIX}/../nvidia/nccl ${toolkit}/..)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${roots} PATH_SUFFIXES include NO_DEFAULT_PATH)
  find_path(NCCL_INCLUDE_DIR nccl.h)
  if(NCCL_INCLUDE_DIR)
    find_library(NCCL_LIBRARY NAMES libnccl.so.2 HINTS ${NCCL_INCLUDE_DIR}/.. NO_DEFAULT_PATH
      PATH_SUFFIXES lib lib64 lib/${CMAKE_SYSTEM_PROCESSOR}-linux-gnu)
    find_library(NCCL_LIBRARY NAMES libnccl.so.2)
  endif()
  if(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
    set(${obstacle} "${nvcc} was found, but not NCCL; set NCCL_ROOT" PARENT_SCOPE)
    return()
  endif()
  file(STRINGS ${NCCL_INCLUDE_DIR}/nccl.h nccl_version REGEX "^#define NCCL_(MAJOR|MINOR|PATCH) ")
  list(TRANSFORM nccl_version REPLACE "[^0-9]" "")
  list(JOIN nccl_version . nccl_version)
  if(nccl_version VERSION_LESS 2.28.7)
    set(${obstacle} "${NCCL_INCLUDE_DIR} has NCCL ${nccl_version}; set NCCL_ROOT to 2.28.7 or later"
      PARENT_SCOPE)
    unset(NCCL_INCLUDE_DIR CACHE)  # so that the next attempt looks again
    unset(NCCL_LIBRARY CACHE)
    return()
  endif()

  # Enabling the language cannot be undone, so try the two compilers together first.
  if(NOT CMAKE_CUDA_HOST_COMPILER)
    set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
  endif()
  if(NOT WEIGHTCAST_CUDA_TRIED STREQUAL "${nvcc};${CMAKE_CUDA_HOST_COMPILER}")
    set(probe ${PROJECT_BINARY_DIR}/CMakeFiles/cuda_probe.cu)
    file(WRITE ${probe} "#include <span>\n__global__ void probe() {}\n")
    execute_process(
      COMMAND ${nvcc} -ccbin ${CMAKE_CUDA_HOST_COMPILER} -std=c++20 -c ${probe} -o ${probe}.o
      RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
    if(NOT status EQUAL 0)
      string(REGEX MATCH "[^\n]*(error|fatal)[^\n]*" reason "${output}")
      set(${obstacle} "${nvcc} does not work with ${CMAKE_CUDA_HOST_COMPILER}: ${reason}"
        PARENT_SCOPE)
      return()
    endif()
    set(WEIGHTCAST_CUDA_TRIED "${nvcc};${CMAKE_CUDA_HOST_COMPILER}" CACHE INTERNAL "")
  endif()

  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${nvcc} PARENT_SCOPE)
  endif()
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CUDA_HOST_COMPILER} PARENT_SCOPE)
  set(${obstacle} "" PARENT_SCOPE)
endfunction()

set(WEIGHTCAST_HAS_CUDA OFF)
set(obstacle "WEIGHTCAST_CUDA is OFF")
if(NOT WEIGHTCAST_CUDA STREQUAL OFF)
  weightcast_find_cuda(obstacle)
endif()
if(obstacle AND WEIGHTCAST_CUDA STREQUAL ON)
  message(FATAL_ERROR "WEIGHTCAST_CUDA is ON, but ${obstacle}")
elseif(obstacle)
  message(STATUS "weightcast: building without CUDA and NCCL: ${obstacle}")
  return()
endif()

# Ampere and Hopper, and PTX for whatever is newer.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
# Targets link the shared CUDA::cudart, which is the one that LibTorch uses.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

add_library(NCCL::nccl SHARED IMPORTED)
set_target_properties(NCCL::nccl PROPERTIES
  IMPORTED_LOCATION ${NCCL_LIBRARY}
  INTERFACE_INCLUDE_DIRECTORIES ${NCCL_INCLUDE_DIR}
  INTERFACE_LINK_LIBRARIES CUDA::cudart)

set(WEIGHTCAST_HAS_CUDA ON)
set(architectures ${CMAKE_CUDA_ARCHITECTURES})
if(NOT architectures)  # a parent project has loaded a CUDA torch's package, which sets the flags
  string(REGEX MATCHALL "sm_[0-9a-z]+" architectures "${CMAKE_CUDA_FLAGS}")
endif()
message(STATUS "weightcast: building with CUDA ${CUDAToolkit_VERSION} for architectures "
  "${architectures}, and NCCL from ${NCCL_LIBRARY}")
