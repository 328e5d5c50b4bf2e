# Each room depends only on those before it.
foreach(room base plan model commit kernels kernels/host device control transport world layout binding sender receiver runtime checkpoint cli)
  add_subdirectory(${room})
endforeach()

if(WEIGHTCAST_PYTHON)
  add_subdirectory(python)
endif()
