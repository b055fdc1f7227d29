/* Compressed rows. A block takes one row of the batch, and has a thread for each channel. */
#include "backend/cuda/attention/splits.cuh"
#include "backend/cuda/kernels.h"

constexpr int TOKEN_LANES = 8; /* which pool eight channels together, taking the tokens in turn */

/* This thread's channel. `tokens` holds the inputs of each. */
DEVICE float pool_tokens(const compress_op &op, const bf16 *const *tokens, int n_tokens)
{
    int width = op.out.row_width, ratio = op.out.ratio, n_values = op.overlaps ? 2 * width : width;
    int lane = threadIdx.x % TOKEN_LANES, column = min((int)threadIdx.x - lane, width - 8);
    float2 stats[8];
    float sums[8] = {}, pooled = 0;
    unrolled<8>([&](int i) { stats[i] = {NO_PEAK, 0}; });
#pragma unroll 2
    for (int token = lane; token < n_tokens; token += TOKEN_LANES) {
        int at = column + (op.overlaps && token >= n_tokens - ratio ? width : 0);
        float values[8], gates[8], bias[8];
        load8(values, tokens[token] + at);
        load8(gates, tokens[token] + n_values + at);
        load8(bias, op.bias + token % ratio * n_values + at);
        unrolled<8>([&](int i) {
            sums[i] = fold_stats(stats[i], {(gates[i] + bias[i]) * LOG2_E, 1})(sums[i], values[i]);
        });
    }
    unrolled<8>([&](int i) {
        float factor = power_of_two(stats[i].x - warp_max<TOKEN_LANES>(stats[i].x));
        float mean = warp_sum<TOKEN_LANES>(sums[i] * factor) / warp_sum<TOKEN_LANES>(stats[i].y * factor);
        pooled = i == lane && (int)threadIdx.x < width ? mean : pooled;
    });
    return pooled;
}

DEVICE float rotate(const compress_op &op, float own, int position)
{
    float other = __shfl_xor_sync(ALL_LANES, own, 1), sine, cosine;
    int pair = (int)threadIdx.x / 2 - (op.out.row_width / 2 - op.n_pairs);
    if (pair < 0 || pair >= op.n_pairs)
        return own;
    sincosf((float)position * op.frequencies[pair], &sine, &cosine);
    return fmaf(own, cosine, (threadIdx.x % 2 ? other : -other) * sine);
}

/* As fp8_row_store. Groups may span warps, so each warp looks at the whole of its own. */
DEVICE void store_row(const paged_kv &kv, char *row, const bf16 *channels)
{
    const fp8_row &f = kv.fp8;
    int channel = threadIdx.x;
    if (channel >= f.n_coded && channel < kv.row_width)
        *reinterpret_cast<bf16 *>(row + fp8_row_plain_at(&f, channel)) = channels[channel];
    if (channel / WARP * WARP >= f.n_coded)
        return;
    int group = channel / WARP * WARP / f.group_width, first = group * f.group_width;
    uint32_t largest = 0;
    for (int i = first + channel % WARP; i < min(first + f.group_width, f.n_coded); i += WARP)
        largest = max(largest, fp8_magnitude(channels[i]));
    float scale = fp8_scale(warp_max(largest));
    if (channel < f.n_coded)
        row[channel] = (char)e4m3_from_float(bf16_to_float(channels[channel]) * __frcp_rn(scale));
    if (channel == first)
        reinterpret_cast<float *>(row + f.scales_at)[group] = scale;
}

static __global__ void __launch_bounds__(MAX_LATENT_RANK)
    compress_kernel(const __grid_constant__ compress_op op)
{
    __shared__ const bf16 *tokens[MAX_POOLED_TOKENS];
    __shared__ float warp_squares[WARP];
    __shared__ bf16 channels[MAX_LATENT_RANK];
    int row = blockIdx.x, width = op.out.row_width, ratio = op.out.ratio;
    float weight = (int)threadIdx.x < width ? op.norm[threadIdx.x] : 0;
    int end = op.at.positions[row] + 1, start = end - ratio; /* Places are older than any kernel nearby. */
    if (start < 0 || start % ratio)
        return await_inputs();
    int first = op.overlaps ? max(0, start - ratio) : start;
    char *out = kv_row_at(&op.out, row, start / ratio);
    for (int i = threadIdx.x; i < end - first; i += blockDim.x)
        tokens[i] =
            reinterpret_cast<const bf16 *>(ring_read(&op.at, &op.inputs, row, first + i)) + op.first_column;
    __syncthreads();
    await_inputs();
    float pooled = pool_tokens(op, tokens, end - first);
    float inverse_size = rsqrtf(block_sum(pooled * pooled, warp_squares) / width + op.eps);
    channels[threadIdx.x] = (bf16)pack_bf16(rotate(op, weight * (pooled * inverse_size), start), 0);
    __syncthreads();
    store_row(op.out, out, channels);
}

void cuda_compress(const compress_op *op, cudaStream_t stream)
{
    const fp8_row &f = op->out.fp8;
    CHECK(op->out.ratio * (1 + op->overlaps) <= MAX_POOLED_TOKENS && op->out.row_width <= MAX_LATENT_RANK);
    CHECK(f.n_coded <= f.group_width || f.group_width % WARP == 0);
    launch(compress_kernel, op->at.n_rows, ROUND_UP(op->out.row_width, WARP), 0, stream, *op);
}
