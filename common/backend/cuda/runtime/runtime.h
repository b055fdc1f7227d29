/* Errors and memory of the CUDA runtime. Any thread, on its current device. */
#pragma once

#include <cuda_runtime_api.h>

#include "base/error.h"

/* A build for tests, in which a Hopper GPU runs the code of compute capability 8.6 or 8.9 within its limits.
 */
#ifndef POSES_AS
#define POSES_AS 0
#endif

/* The most shared memory of a block at compute capability 8.6, which has least. */
enum { ANY_GPU_SHARED_BYTES = 99 * 1024 };

int cuda_attribute(enum cudaDeviceAttr attribute);

/* If `status` is a failure, describes it as "CUDA could not DOING: cause". */
bool cuda_ok(cudaError_t status, const char *doing, error *err);

/* Waits for a stream, and reports any failure that this thread has met since the last call. */
bool cuda_wait(cudaStream_t stream, const char *doing, error *err);

/* Zeroed; NULL when memory is short. cudaFree and cudaFreeHost release them. */
void *cuda_alloc(size_t bytes);
void *cuda_alloc_host(size_t bytes);
