weightcast_add_room(base
  SOURCES log.cpp name_set.cpp options.cpp tensor.cpp text.cpp
  OPTIMISE -O2
  USES spdlog::spdlog)
