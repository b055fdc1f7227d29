/* Moves pages to and from a staging buffer, and takes checksums. */
#include "backend/cuda/kernels.h"
#include "backend/cuda/runtime/device.cuh"

constexpr int THREADS = 256, THREAD_WORDS = 8, BLOCK_WORDS = THREADS * THREAD_WORDS, BATCH_PAGES = 256;

/* The list travels as a kernel parameter, so it needs no memory and no copy of its own. */
struct page_batch {
    page_store store;
    uint64_t *staging;
    int first; /* place of pages[0] in the staging buffer */
    int32_t pages[BATCH_PAGES];
};

/* One block's share of `n_words`: copies it if there is a `to`, and adds its checksum if there is a `sum`. */
DEVICE void move_words(uint64_t *to, const uint64_t *from, uint64_t n_words, uint64_t first_index,
                       uint64_t *sum)
{
    __shared__ uint64_t warp_totals[WARP];
    uint64_t first = (uint64_t)blockIdx.x * BLOCK_WORDS + threadIdx.x, words[THREAD_WORDS], own = 0, total;
#pragma unroll
    for (int i = 0; i < THREAD_WORDS; i++)
        words[i] = first + i * THREADS < n_words ? from[first + i * THREADS] : 0;
#pragma unroll
    for (int i = 0; i < THREAD_WORDS; i++) {
        uint64_t at = first + i * THREADS;
        if (at < n_words && to)
            to[at] = words[i];
        if (at < n_words && sum)
            own += checksum_word(words[i], first_index + at);
    }
    if (!sum)
        return;
    block_prefix(own, warp_totals, total);
    if (threadIdx.x == 0)
        atomicAdd((unsigned long long *)sum, total);
}

/* Gathers if there is a `sum`, else scatters. */
static __global__ void pages_kernel(const __grid_constant__ page_batch batch, uint64_t *sum)
{
    await_inputs();
    const page_store &store = batch.store;
    uint64_t n_words = store.layer_page_bytes / 8, layer = blockIdx.y, place = batch.first + blockIdx.z;
    uint64_t *page = (uint64_t *)store.base + (layer * store.n_pages + batch.pages[blockIdx.z]) * n_words;
    uint64_t staged_at = (place * store.n_layers + layer) * n_words;
    if (sum)
        move_words(batch.staging + staged_at, page, n_words, staged_at, sum);
    else
        move_words(page, batch.staging + staged_at, n_words, 0, nullptr);
}

static void move_pages(const page_copy_op *op, uint64_t *sum, cudaStream_t stream)
{
    for (int first = 0; first < op->n_pages; first += BATCH_PAGES) {
        page_batch batch = {op->store, (uint64_t *)op->staging, first, {}};
        int n_pages = MIN(BATCH_PAGES, op->n_pages - first);
        memcpy(batch.pages, op->pages + first, n_pages * sizeof *op->pages);
        dim3 grid(CEIL_DIV(op->store.layer_page_bytes / 8, BLOCK_WORDS), op->store.n_layers, n_pages);
        launch(pages_kernel, grid, THREADS, 0, stream, batch, sum);
    }
}

void cuda_pages_gather(const page_copy_op *op, uint64_t *sum, cudaStream_t stream)
{
    move_pages(op, sum, stream);
}

void cuda_pages_scatter(const page_copy_op *op, cudaStream_t stream)
{
    move_pages(op, nullptr, stream);
}

static __global__ void checksum_kernel(const uint64_t *words, uint64_t n_words, uint64_t *sum)
{
    await_inputs();
    move_words(nullptr, words, n_words, 0, sum);
}

void cuda_checksum(const void *data, size_t bytes, uint64_t *sum, cudaStream_t stream)
{
    launch(checksum_kernel, CEIL_DIV(bytes / 8, BLOCK_WORDS), THREADS, 0, stream, (const uint64_t *)data,
           bytes / 8, sum);
}

void cuda_pages_preload(void)
{
    cudaFuncAttributes attributes;
    cudaFuncGetAttributes(&attributes, pages_kernel);
    cudaFuncGetAttributes(&attributes, checksum_kernel);
}
