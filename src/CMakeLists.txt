# Each room depends only on those before it.
foreach(room base plan model protocol kernels kernels/host device control transport world layout update checkpoint cli)
  add_subdirectory(${room})
endforeach()

if(WEIGHTCAST_PYTHON)
  add_subdirectory(python)
endif()
