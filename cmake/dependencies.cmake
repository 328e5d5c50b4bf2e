set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
find_package(CLI11 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(spdlog REQUIRED)

# xxHash ships no CMake package. Its header holds the whole implementation.
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
add_library(xxhash::xxhash INTERFACE IMPORTED)
target_include_directories(xxhash::xxhash INTERFACE ${XXHASH_INCLUDE_DIR})
target_compile_definitions(xxhash::xxhash INTERFACE XXH_INLINE_ALL)

# With no GPU to ask, a CUDA torch picks architectures that new toolkits have dropped.
if(NOT DEFINED TORCH_CUDA_ARCH_LIST AND NOT DEFINED ENV{TORCH_CUDA_ARCH_LIST})
  set(TORCH_CUDA_ARCH_LIST "8.0;9.0+PTX")
endif()
find_package(Torch 2.11 REQUIRED)

# A pip torch needs the NCCL of its own wheel, which the toolkit's older one would shadow.
find_library(TORCH_NCCL_LIBRARY libnccl.so.2
  PATHS ${TORCH_INSTALL_PREFIX}/../nvidia/nccl/lib NO_DEFAULT_PATH)
if(TORCH_NCCL_LIBRARY)
  set_property(TARGET torch APPEND PROPERTY INTERFACE_LINK_LIBRARIES ${TORCH_NCCL_LIBRARY})
endif()
