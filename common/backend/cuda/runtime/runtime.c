#include "backend/cuda/runtime/runtime.h"

#include <string.h>

#include "base/macros.h"

int cuda_attribute(enum cudaDeviceAttr attribute)
{
    if (POSES_AS && attribute == cudaDevAttrComputeCapabilityMajor)
        return 8;
    if (POSES_AS && attribute == cudaDevAttrComputeCapabilityMinor)
        return POSES_AS % 10;
    if (POSES_AS && attribute == cudaDevAttrMaxSharedMemoryPerMultiprocessor)
        return ANY_GPU_SHARED_BYTES + 1024;
    int device = 0, value = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&value, attribute, device);
    return value;
}

bool cuda_ok(cudaError_t status, const char *doing, error *err)
{
    return status == cudaSuccess || FAIL(err, "CUDA could not %s: %s", doing, cudaGetErrorString(status));
}

bool cuda_wait(cudaStream_t stream, const char *doing, error *err)
{
    cudaStreamSynchronize(stream);
    return cuda_ok(cudaGetLastError(), doing, err);
}

static void *allocate(size_t bytes, bool on_host)
{
    void *memory = NULL;
    bool had_failed = cudaPeekAtLastError() != cudaSuccess;
    bytes = MAX(bytes, 1);
    if ((on_host ? cudaMallocHost(&memory, bytes) : cudaMalloc(&memory, bytes)) == cudaSuccess)
        return memory;
    /* NULL is the whole answer, but an earlier failure must still be reported. */
    if (!had_failed)
        cudaGetLastError();
    return NULL;
}

void *cuda_alloc(size_t bytes)
{
    void *memory = allocate(bytes, false);
    if (memory) {
        /* The thread's own stream neither waits for queued work nor disturbs the recording of a graph. */
        cudaMemsetAsync(memory, 0, bytes, cudaStreamPerThread);
        cudaStreamSynchronize(cudaStreamPerThread);
    }
    return memory;
}

void *cuda_alloc_host(size_t bytes)
{
    void *memory = allocate(bytes, true);
    return memory ? memset(memory, 0, bytes) : NULL;
}
