# Finds Python, and the torch and pybind11 that go with it, for the Python package.

find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# Sets `folder` to where Python would import `package` from, or to nothing.
function(weightcast_locate_package folder package)
  execute_process(
    COMMAND ${Python3_EXECUTABLE} -c
      "import importlib.util as u; print(*u.find_spec('${package}').submodule_search_locations)"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${folder} "${found}" PARENT_SCOPE)
endfunction()

weightcast_locate_package(WEIGHTCAST_TORCH_PACKAGE torch)
if(NOT EXISTS "${WEIGHTCAST_TORCH_PACKAGE}/lib/libtorch_python.so")
  message(FATAL_ERROR
    "weightcast is built against your own torch, and ${Python3_EXECUTABLE} finds none. pip hides "
    "it from a build unless told otherwise. With torch installed, run:\n"
    "  pip install scikit-build-core pybind11\n"
    "  pip install --no-build-isolation .\n")
endif()

# conda's torch links to libraries that lie in the environment's own lib, beside their headers.
file(REAL_PATH ${WEIGHTCAST_TORCH_PACKAGE}/lib/libtorch_cpu.so torch_prefix)
cmake_path(GET torch_prefix PARENT_PATH torch_prefix)
cmake_path(GET torch_prefix PARENT_PATH torch_prefix)
list(APPEND CMAKE_PREFIX_PATH ${torch_prefix})
set(Torch_DIR ${torch_prefix}/share/cmake/Torch)

set(torch_version_file ${WEIGHTCAST_TORCH_PACKAGE}/version.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${torch_version_file})
execute_process(
  COMMAND ${Python3_EXECUTABLE} -P ${PROJECT_SOURCE_DIR}/src/python/weightcast/_torch_build.py
    ${torch_version_file}
  OUTPUT_VARIABLE WEIGHTCAST_TORCH_BUILD OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCH "^[0-9]+[.][0-9]+" torch_release "${WEIGHTCAST_TORCH_BUILD}")
if(torch_release VERSION_LESS 2.11)
  message(FATAL_ERROR "weightcast needs torch 2.11 or later, and this is ${WEIGHTCAST_TORCH_BUILD}")
endif()
message(STATUS "weightcast: building the Python package for torch ${WEIGHTCAST_TORCH_BUILD}")

# The package has a folder for each torch, so that one wheel can hold several builds. An editable
# install ignores a folder whose name is not an identifier.
string(REGEX MATCHALL "[0-9A-Za-z]+" words "torch ${WEIGHTCAST_TORCH_BUILD}")
list(JOIN words _ folder)
set(WEIGHTCAST_BUILD_FOLDER _builds/${folder})

# The pybind11 that torch brings, if any, is the one that shares its Python types.
weightcast_locate_package(pybind11_package pybind11)
find_path(WEIGHTCAST_PYBIND11_INCLUDE_DIR pybind11/pybind11.h NO_CACHE NO_DEFAULT_PATH
  PATHS ${torch_prefix}/include ${pybind11_package}/include)
if(NOT WEIGHTCAST_PYBIND11_INCLUDE_DIR)
  message(FATAL_ERROR "The Python package needs pybind11 3; run: pip install pybind11")
endif()

if(SKBUILD AND WEIGHTCAST_CUDA STREQUAL AUTO AND NOT WEIGHTCAST_TORCH_BUILD MATCHES "CUDA")
  set(WEIGHTCAST_CUDA OFF)
endif()
