if(WEIGHTCAST_HAS_CUDA)
  weightcast_add_component(kernels SOURCES copy.cpp digest.cpp dot.cpp patch.cpp scan_pages.cpp launch.cu DEPENDS base USES CUDA::cudart)
  # Lets the GPU call std::array's constexpr members.
  set_source_files_properties(launch.cu PROPERTIES COMPILE_OPTIONS --expt-relaxed-constexpr)
else()
  weightcast_add_component(kernels SOURCES copy.cpp digest.cpp dot.cpp patch.cpp scan_pages.cpp DEPENDS base)
endif()
