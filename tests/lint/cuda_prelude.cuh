/* Lets clang-tidy read the .cu files. Its own CUDA headers know only older toolkits, so this declares the
 * few things that nvcc has built in and that our kernels use. It is never compiled. */
#pragma once

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#include <cuda_runtime.h>

#include <__clang_cuda_builtin_vars.h>

#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__
#define __noinline__
#define __CUDACC__

__device__ float ceilf(float), exp2f(float), expf(float), fabsf(float), log1pf(float), logf(float),
    tanhf(float), rsqrtf(float), sqrtf(float);
__device__ float fmaf(float, float, float), fmaxf(float, float), fminf(float, float);
__device__ float copysignf(float, float), ldexpf(float, int);
__device__ double ceil(double);
__device__ void sincosf(float, float *, float *);
__device__ bool isnan(float), isfinite(float);
__device__ void *memcpy(void *, const void *, size_t);
template <typename A, typename B> __host__ __device__ auto min(A a, B b)
{
    return a < b ? a + B() : b + A();
}

template <typename A, typename B> __host__ __device__ auto max(A a, B b)
{
    return a > b ? a + B() : b + A();
}

__device__ float __expf(float), __frcp_rn(float), __frcp_rd(float), __fdividef(float, float),
    __fmul_rn(float, float), __fmul_rd(float, float);
__device__ float __uint_as_float(unsigned);
__device__ unsigned __float_as_uint(float);
__device__ unsigned long long __float2ull_rn(float);
__device__ int __popc(unsigned), __clz(int), __clzll(long long), __syncthreads_and(int),
    __syncthreads_or(int), __any_sync(unsigned, int), __all_sync(unsigned, int), __ffs(int),
    __ffsll(long long), __popcll(unsigned long long);
__device__ unsigned __umulhi(unsigned, unsigned);
__device__ void __syncwarp();
__device__ unsigned __reduce_min_sync(unsigned, unsigned), __reduce_or_sync(unsigned, unsigned);
template <typename... Arguments> __device__ int printf(const char *, Arguments...);
__device__ int atomicMax(int *, int);
__device__ unsigned __ballot_sync(unsigned, int), __byte_perm(unsigned, unsigned, unsigned),
    __reduce_max_sync(unsigned, unsigned), atomicInc(unsigned *, unsigned);
__device__ size_t __cvta_generic_to_shared(const void *);
__device__ void *__cvta_shared_to_generic(size_t);
__device__ unsigned __funnelshift_l(unsigned, unsigned, unsigned),
    __funnelshift_r(unsigned, unsigned, unsigned);
template <typename T> __device__ T __ldcg(const T *);
template <typename T> __device__ T __ldcs(const T *);
template <typename T> __device__ void __stcg(T *, T);
template <typename T> __device__ void __stcs(T *, T);
template <typename T> __device__ T __shfl_sync(unsigned, T, int, int = 32);
template <typename T> __device__ T __shfl_xor_sync(unsigned, T, int);
template <typename T> __device__ T __shfl_up_sync(unsigned, T, unsigned);
template <typename T, typename U> __device__ T atomicAdd(T *, U);
template <typename T, typename U> __device__ T atomicOr(T *, U);

template <typename Kernel> cudaError_t cudaFuncSetAttribute(Kernel *, cudaFuncAttribute, int);
template <typename Kernel> cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *, Kernel *);
