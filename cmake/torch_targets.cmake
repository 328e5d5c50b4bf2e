# Gives the build the targets `torch` and `c10`. WEIGHTCAST_TORCH_CUDA becomes the major version of
# the CUDA that torch was built for, or nothing.

include(${CMAKE_CURRENT_LIST_DIR}/torch.cmake)

# Sets `major` from the name of the CUDA runtime that the torch under `prefix` is linked to.
function(weightcast_read_torch_cuda major prefix)
  set(${major} "" PARENT_SCOPE)
  if(EXISTS ${prefix}/lib/libc10_cuda.so)
    set(runtime "libcudart[-0-9a-f]*[.]so[.]([0-9]+)")
    file(STRINGS ${prefix}/lib/libc10_cuda.so name REGEX "^${runtime}" LIMIT_COUNT 1)
    if(name MATCHES "${runtime}")
      set(${major} ${CMAKE_MATCH_1} PARENT_SCOPE)
    endif()
  endif()
endfunction()

# Stands in for torch's CMake package. The library reaches torch's CUDA half only through c10's
# registries, so it needs none of that half's headers.
function(weightcast_import_torch prefix)
  include(${Torch_DIR}/TorchConfigVersion.cmake)
  if(PACKAGE_VERSION VERSION_LESS 2.11)
    message(FATAL_ERROR "weightcast needs torch 2.11 or later, and ${prefix} has ${PACKAGE_VERSION}")
  endif()
  set(Torch_VERSION ${PACKAGE_VERSION} PARENT_SCOPE)
  set(TORCH_INSTALL_PREFIX ${prefix} PARENT_SCOPE)

  add_library(c10 SHARED IMPORTED)
  set_target_properties(c10 PROPERTIES
    IMPORTED_LOCATION ${prefix}/lib/libc10.so
    INTERFACE_INCLUDE_DIRECTORIES "${prefix}/include;${prefix}/include/torch/csrc/api/include")
  add_library(torch SHARED IMPORTED)
  set_target_properties(torch PROPERTIES
    IMPORTED_LOCATION ${prefix}/lib/libtorch_cpu.so
    INTERFACE_COMPILE_DEFINITIONS "USE_DISTRIBUTED"
    INTERFACE_LINK_LIBRARIES c10)

  # Loading libtorch_cuda.so fills those registries, which a wheel leaves to `import torch`. No
  # symbol of it is used, so the linker would drop it, and programs would find no GPU. Its own
  # libraries are found at run time, where the linker might take the toolkit's for them.
  if(NOT SKBUILD)
    set_property(TARGET torch APPEND PROPERTY INTERFACE_LINK_LIBRARIES
      "-Wl,--push-state,--no-as-needed \"${prefix}/lib/libtorch_cuda.so\" -Wl,--pop-state")
    set_property(TARGET torch PROPERTY INTERFACE_LINK_OPTIONS LINKER:--allow-shlib-undefined)
  endif()
endfunction()

# For a CUDA torch, torch's own package demands cuBLAS, cuFFT, cuRAND and NVRTC in the toolkit, and
# replaces the list of architectures. So see which torch this is before loading that package.
find_path(torch_package TorchConfig.cmake NO_CACHE
  HINTS ${Torch_DIR} ENV Torch_DIR ${Torch_ROOT} ENV Torch_ROOT
  PATHS ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH ${CMAKE_SYSTEM_PREFIX_PATH}
  PATH_SUFFIXES Torch share/cmake/Torch NO_DEFAULT_PATH)
if(torch_package AND NOT TARGET torch)
  get_filename_component(torch_prefix ${torch_package}/../../.. ABSOLUTE)
  if(SKBUILD OR EXISTS ${torch_prefix}/lib/libtorch_cuda.so)
    set(Torch_DIR ${torch_package})
    weightcast_import_torch(${torch_prefix})
  endif()
endif()
weightcast_find_torch(2.11 REQUIRED)
weightcast_read_torch_cuda(WEIGHTCAST_TORCH_CUDA "${TORCH_INSTALL_PREFIX}")
