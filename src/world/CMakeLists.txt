if(WEIGHTCAST_HAS_MPI)
  set(mpi_half SOURCES mpi_world.cpp USES MPI::MPI_CXX)
endif()
weightcast_add_room(world
  SOURCES attendance.cpp doorman.cpp lobby.cpp lobby_mail.cpp seating.cpp socket.cpp store_world.cpp
          waiting_room.cpp world.cpp
  OPTIMISE -O1
  ROOMS build_id control transport
  USES torch
  ${mpi_half})
