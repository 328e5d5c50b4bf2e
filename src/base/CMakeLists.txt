weightcast_add_room(base SOURCES log.cpp tensor.cpp text.cpp USES spdlog::spdlog)
