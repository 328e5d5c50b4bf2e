# Finds LibTorch, for the build and for projects that use the installed package. Unless there is a
# target `torch` already, the arguments go to find_package.
macro(weightcast_find_torch)
  # With no GPU to ask, a CUDA torch picks architectures that new toolkits have dropped.
  if(NOT DEFINED TORCH_CUDA_ARCH_LIST AND NOT DEFINED ENV{TORCH_CUDA_ARCH_LIST})
    set(TORCH_CUDA_ARCH_LIST "8.0;9.0+PTX")
  endif()
  if(NOT TARGET torch)
    find_package(Torch ${ARGN})
  endif()

  # A pip torch needs the NCCL of its own wheel, which the toolkit's older one would shadow.
  find_library(TORCH_NCCL_LIBRARY libnccl.so.2
    PATHS ${TORCH_INSTALL_PREFIX}/../nvidia/nccl/lib NO_DEFAULT_PATH)
  if(TORCH_NCCL_LIBRARY)
    set_property(TARGET torch APPEND PROPERTY INTERFACE_LINK_LIBRARIES ${TORCH_NCCL_LIBRARY})
  endif()
endmacro()
