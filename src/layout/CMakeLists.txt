weightcast_add_room(layout SOURCES builtin.cpp layout.cpp shard.cpp ROOMS plan USES torch)
