weightcast_add_room(world
  SOURCES mpi_world.cpp world.cpp
  ROOMS control transport
  USES MPI::MPI_CXX)
