if(WEIGHTCAST_HAS_MPI)
  set(mpi_half SOURCES mpi_call.cpp mpi_channel.cpp mpi_faults.cpp USES MPI::MPI_CXX)
endif()
weightcast_add_room(control
  SOURCES address_book.cpp all_gather.cpp clients.cpp exit_hook.cpp mailboxes.cpp
          post_office.cpp store_channel.cpp
  OPTIMISE -O2
  ROOMS base
  USES torch Threads::Threads
  ${mpi_half})
