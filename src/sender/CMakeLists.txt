weightcast_add_component(sender
  SOURCES committed.cpp computed_shards.cpp quantising_source.cpp reading.cpp scanner.cpp
          snapshot.cpp source.cpp
  OPTIMISE -O2
  DEPENDS binding commit
  USES torch)
