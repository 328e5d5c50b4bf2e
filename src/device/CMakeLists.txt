weightcast_add_room(device SOURCES device.cpp no_cuda.cpp ROOMS base kernels USES c10)
