weightcast_add_room(transport SOURCES mpi.cpp no_nccl.cpp ROOMS base device control USES MPI::MPI_CXX)
