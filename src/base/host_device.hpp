// Marks a function that is compiled for the host and for a GPU alike.
#pragma once

#ifdef __CUDACC__
#define WEIGHTCAST_HOST_DEVICE __host__ __device__
#else
#define WEIGHTCAST_HOST_DEVICE
#endif
