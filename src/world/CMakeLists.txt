if(WEIGHTCAST_HAS_MPI)
  set(mpi_half SOURCES mpi_world.cpp USES MPI::MPI_CXX)
endif()
weightcast_add_room(world SOURCES world.cpp ROOMS control transport ${mpi_half})
