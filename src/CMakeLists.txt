# Each room depends only on those before it.
foreach(room base plan model protocol kernels kernels/host device control transport world layout update checkpoint)
  add_subdirectory(${room})
endforeach()

if(WEIGHTCAST_HAS_MPI AND NOT SKBUILD)  # a wheel holds only the Python package
  add_subdirectory(cli)
endif()
if(WEIGHTCAST_PYTHON)
  add_subdirectory(python)
endif()
