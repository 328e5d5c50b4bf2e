# Each room depends only on those before it.
foreach(room base plan model protocol kernels kernels/host device control transport world layout update checkpoint)
  add_subdirectory(${room})
endforeach()

add_subdirectory(cli)
