weightcast_add_component(rendezvous
  SOURCES client.cpp leader_key.cpp server.cpp store.cpp store_world.cpp world.cpp
  OPTIMISE -O1
  DEPENDS build_id membership transport
  USES torch)
