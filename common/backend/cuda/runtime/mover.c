#include "backend/cuda/runtime/mover.h"

#include <pthread.h>

#include "backend/cuda/kernels.h"
#include "backend/cuda/runtime/runtime.h"
#include "base/alloc.h"

struct cuda_mover {
    cudaStream_t stream;
    pthread_mutex_t sum_lock;
    uint64_t *sum, *host_sum;
};

bool cuda_open_urgent_stream(cudaStream_t *stream, error *err)
{
    int lowest = 0, highest = 0;
    cudaDeviceGetStreamPriorityRange(&lowest, &highest);
    return cuda_ok(cudaStreamCreateWithPriority(stream, cudaStreamNonBlocking, highest), "make a stream",
                   err);
}

cuda_mover *cuda_mover_create(error *err)
{
    cuda_mover *mover = xmalloc(sizeof *mover);
    *mover = (cuda_mover){.sum_lock = PTHREAD_MUTEX_INITIALIZER,
                          .sum = cuda_alloc(sizeof *mover->sum),
                          .host_sum = cuda_alloc_host(sizeof *mover->host_sum)};
    cuda_pages_preload();
    if (((mover->sum && mover->host_sum) || FAIL(err, "too little memory is left to move pages")) &&
        cuda_open_urgent_stream(&mover->stream, err))
        return mover;
    cuda_mover_free(mover);
    return NULL;
}

void cuda_mover_free(cuda_mover *mover)
{
    if (!mover)
        return;
    if (mover->stream)
        cudaStreamDestroy(mover->stream);
    cudaFree(mover->sum);
    cudaFreeHost(mover->host_sum);
    free(mover);
}

static void begin_sum(cuda_mover *mover)
{
    pthread_mutex_lock(&mover->sum_lock);
    cudaMemsetAsync(mover->sum, 0, sizeof *mover->sum, mover->stream);
}

static bool end_sum(cuda_mover *mover, const char *doing, uint64_t *checksum, error *err)
{
    cudaMemcpyAsync(mover->host_sum, mover->sum, sizeof *mover->sum, cudaMemcpyDeviceToHost, mover->stream);
    bool ok = cuda_wait(mover->stream, doing, err);
    *checksum = *mover->host_sum;
    pthread_mutex_unlock(&mover->sum_lock);
    return ok;
}

bool cuda_mover_gather(cuda_mover *mover, const page_copy_op *op, uint64_t *checksum, error *err)
{
    begin_sum(mover);
    cuda_pages_gather(op, mover->sum, mover->stream);
    return end_sum(mover, "gather pages", checksum, err);
}

bool cuda_mover_scatter(cuda_mover *mover, const page_copy_op *op, error *err)
{
    cuda_pages_scatter(op, mover->stream);
    return cuda_wait(mover->stream, "scatter pages", err);
}

bool cuda_mover_checksum(cuda_mover *mover, const void *staging, size_t bytes, uint64_t *checksum, error *err)
{
    begin_sum(mover);
    cuda_checksum(staging, bytes, mover->sum, mover->stream);
    return end_sum(mover, "take a checksum", checksum, err);
}
