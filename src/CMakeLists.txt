# Each component depends only on those before it.
set(components base plan model kernels kernels/host device control transport membership mpi commit
  layout binding sender receiver runtime checkpoint cli)
if(NOT WEIGHTCAST_HAS_MPI)
  list(REMOVE_ITEM components mpi)
endif()
foreach(component IN LISTS components)
  add_subdirectory(${component})
endforeach()

if(WEIGHTCAST_PYTHON)
  add_subdirectory(python)
endif()
