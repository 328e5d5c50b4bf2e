weightcast_add_component(binding
  SOURCES binding.cpp digest_sums.cpp
  OPTIMISE -O2
  DEPENDS plan device layout
  USES torch)
