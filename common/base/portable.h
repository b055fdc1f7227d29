/* Marks an inline function that host code and CUDA kernels share, so that both compute the same thing. */
#pragma once

#ifdef __CUDACC__
#define PORTABLE static inline __host__ __device__
#else
#define PORTABLE static inline
#endif
