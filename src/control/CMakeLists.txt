if(WEIGHTCAST_HAS_MPI)
  set(mpi_half SOURCES mpi_call.cpp mpi_channel.cpp USES MPI::MPI_CXX)
endif()
weightcast_add_room(control SOURCES all_gather.cpp ROOMS base ${mpi_half})
