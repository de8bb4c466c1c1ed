#pragma once

/// Marks a function that is compiled for the host and, by nvcc, for a GPU too.
#ifdef __CUDACC__
#define ANY_DEVICE __host__ __device__
#else
#define ANY_DEVICE
#endif
