weightcast_add_room(kernels SOURCES copy.cpp ROOMS base)
