weightcast_add_room(control SOURCES mpi_call.cpp ROOMS base USES MPI::MPI_CXX)
