#include "backend/cuda/attention/tiles.cuh"

extern "C" {
#include "base/alloc.h"
}

static bool check_width(const char *name, int width, int most, error *err)
{
    if (width > 0 && width <= most && width % WIDTH_ALIGN == 0)
        return true;
    return FAIL(err, "CUDA attention has no kernel for a %s of %d: it takes multiples of %d up to %d", name,
                width, WIDTH_ALIGN, most);
}

static bool check_sizes(const backend_limits *limits, error *err)
{
    if (limits->window_dim > 0)
        return check_width("head size", limits->window_dim, MAX_LATENT_RANK, err);
    int widest = limits->latent_rank > 0 ? MAX_EXPANDED_DIM : MAX_HEAD_DIM;
    if (!check_width("head size", limits->qk_dim, widest, err) ||
        !check_width("value head size", limits->v_dim, widest, err))
        return false;
    if (limits->latent_rank > 0)
        return check_width("latent rank", limits->latent_rank, MAX_LATENT_RANK, err) &&
               (limits->rope_dim == 0 || check_width("rotary size", limits->rope_dim, MAX_LATENT_ROPE, err));
    if (limits->v_dim != limits->qk_dim)
        return FAIL(err, "CUDA attention has no kernel for a head size of %d with a value head size of %d",
                    limits->qk_dim, limits->v_dim);
    if (limits->n_kv_heads <= 0 || limits->n_heads % limits->n_kv_heads != 0)
        return FAIL(err, "%d attention heads cannot share %d KV heads evenly", limits->n_heads,
                    limits->n_kv_heads);
    return true;
}

cuda_attention *cuda_attention_create(const backend_limits *limits, cudaStream_t stream, error *err)
{
    if (!check_sizes(limits, err))
        return nullptr;
    auto *attention = static_cast<cuda_attention *>(xcalloc(1, sizeof(cuda_attention)));
    attention->stream = stream;
    attention->max_sparse_keys = limits->window_dim > 0 ? limits->max_window_keys : limits->max_context;
    attention->n_processors = cuda_attribute(cudaDevAttrMultiProcessorCount);
    attention->processor_shared_bytes = cuda_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    backend_limits decoding = *limits;
    decoding.n_heads = MAX(limits->n_heads, limits->n_drafter_heads);
    cudaError_t status = cuda_decode_reserve(attention, &decoding);
    if (status == cudaSuccess)
        status = cuda_grouped_reserve(attention, &decoding);
    if (status == cudaSuccess)
        status = cuda_plans_reserve(attention, &decoding);
    if (status == cudaSuccess && limits->window_dim == 0)
        status = cuda_prefill_reserve(attention, limits);
    if (status == cudaSuccess)
        return attention;
    error_set(err, "cannot take scratch memory for attention: %s", cudaGetErrorString(status));
    cudaGetLastError(); /* It is reported here, so `finish` must not find it. */
    cuda_attention_free(attention);
    return nullptr;
}

void cuda_attention_free(cuda_attention *attention)
{
    if (!attention)
        return;
    cudaFree(attention->part_sums);
    cudaFree(attention->part_stats);
    cudaFree(attention->n_parts);
    cudaFree(attention->n_arrived);
    cudaFree(attention->expanded);
    cudaFree(attention->latents);
    cudaFree(attention->carry);
    cudaFree(attention->span_states);
    cudaFree(attention->n_spans_folded);
    cuda_plans_free(attention);
    free(attention);
}
