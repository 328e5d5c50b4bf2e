# Each component depends only on those before it.
foreach(component base plan model kernels kernels/host device control transport membership commit layout
    binding sender receiver runtime checkpoint cli)
  add_subdirectory(${component})
endforeach()

if(WEIGHTCAST_PYTHON)
  add_subdirectory(python)
endif()
