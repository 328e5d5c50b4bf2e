# Everything in the library that calls MPI. An installed Python package must load on hosts without
# MPI, so its build leaves this out of the library, and src/python links it into a plug-in.
if(SKBUILD)
  set(placement OUTSIDE_LIBRARY)
else()
  target_link_libraries(weightcast PUBLIC MPI::MPI_CXX)
  target_compile_definitions(weightcast PUBLIC WEIGHTCAST_HAS_MPI)
endif()
weightcast_add_component(mpi ${placement}
  SOURCES call.cpp channel.cpp faults.cpp transport.cpp world.cpp
  OPTIMISE -O2
  DEPENDS rendezvous
  USES c10 MPI::MPI_CXX)
