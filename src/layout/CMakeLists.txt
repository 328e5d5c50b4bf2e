# at::parallel_for is inline, and keeps to one thread unless its caller is compiled with OpenMP.
find_package(OpenMP COMPONENTS CXX GLOBAL)

weightcast_add_room(layout
  SOURCES ascend.cpp checks.cpp flashinfer.cpp fp8.cpp host.cpp int4.cpp layout.cpp matrices.cpp
          quantiser.cpp rule.cpp shard.cpp
  ROOMS plan host_kernels
  USES torch $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
target_precompile_headers(weightcast_layout PRIVATE <ATen/core/Tensor.h>)
