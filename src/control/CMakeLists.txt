weightcast_add_room(control
  SOURCES all_gather.cpp mpi_call.cpp mpi_channel.cpp
  ROOMS base
  USES MPI::MPI_CXX)
