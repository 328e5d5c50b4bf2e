# A pip torch brings its own OpenMP runtime, which is the one that will be loaded.
if(EXISTS ${TORCH_INSTALL_PREFIX}/version.py)
  find_library(OpenMP_gomp_LIBRARY libgomp.so.1 PATHS ${TORCH_INSTALL_PREFIX}/lib NO_DEFAULT_PATH)
endif()
# at::parallel_for is inline, and keeps to one thread unless its caller is compiled with OpenMP.
find_package(OpenMP COMPONENTS CXX GLOBAL)

weightcast_add_component(layout
  SOURCES box_quantiser.cpp checks.cpp derived.cpp flashinfer.cpp formats.cpp fp8.cpp host.cpp
          layout.cpp matrices.cpp mla.cpp overlap.cpp quantised.cpp quantiser.cpp rule.cpp scales.cpp
          shard.cpp transposed.cpp views.cpp
  DEPENDS plan host_kernels
  USES torch $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
