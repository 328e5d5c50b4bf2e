weightcast_add_room(binding
  SOURCES binding.cpp digest_sums.cpp
  OPTIMISE -O2
  ROOMS plan device layout
  USES torch)
