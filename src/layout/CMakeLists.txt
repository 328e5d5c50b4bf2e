# A pip torch brings its own OpenMP runtime, which is the one that will be loaded.
if(EXISTS ${TORCH_INSTALL_PREFIX}/version.py)
  find_library(OpenMP_gomp_LIBRARY libgomp.so.1 PATHS ${TORCH_INSTALL_PREFIX}/lib NO_DEFAULT_PATH)
endif()
# at::parallel_for is inline, and keeps to one thread unless its caller is compiled with OpenMP.
find_package(OpenMP COMPONENTS CXX GLOBAL)

if(WEIGHTCAST_HAS_CUDA)
  set(gpu_half SOURCES gpu_launch.cpp USES CUDA::cudart)
else()
  set(gpu_half SOURCES no_gpu_launch.cpp)
endif()
weightcast_add_component(layout
  SOURCES box_quantiser.cpp checks.cpp derived.cpp flashinfer.cpp formats.cpp fp8.cpp
          gpu_quantiser.cpp host.cpp layout.cpp matrices.cpp mla.cpp overlap.cpp quantised.cpp
          quantiser.cpp rule.cpp scales.cpp shard.cpp transposed.cpp views.cpp windows.cpp
  DEPENDS plan host_kernels device
  USES torch $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>
  ${gpu_half})
