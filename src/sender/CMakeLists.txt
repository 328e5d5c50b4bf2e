weightcast_add_room(sender
  SOURCES quantising_source.cpp reading.cpp scanner.cpp snapshot.cpp source.cpp
  OPTIMISE -O2
  ROOMS binding commit
  USES torch)
