/* Rotary angles, and the one kernel that writes KV. */
#include "backend/cuda/device.cuh"
#include "backend/cuda/kernels.h"

static __global__ void rope_angles_kernel(rope_angles_op op)
{
    await_inputs();
    float position = max(op.positions[blockIdx.x], 0);
    float *out = op.out + (int64_t)blockIdx.x * 2 * op.n_pairs;
    for (int pair = threadIdx.x; pair < op.n_pairs; pair += blockDim.x) {
        float sine, cosine;
        sincosf(position * op.frequencies[pair], &sine, &cosine);
        out[pair] = cosine * op.scale;
        out[op.n_pairs + pair] = sine * op.scale;
    }
}

void cuda_rope_angles(const rope_angles_op *op, cudaStream_t stream)
{
    launch(rope_angles_kernel, op->n_rows, 64, 0, stream, *op);
}

/* Half a warp takes one head, and keeps it in shared memory as F32 until it is rounded. */
constexpr int HEAD_LANES = 16, BLOCK_HEADS = 8, HEAD_STEP = HEAD_LANES * 8;

/* Asks early for what a later step reads, so that the steps' waits for memory overlap. */
DEVICE void prefetch(const float *items, int n_items)
{
    for (int i = threadIdx.x * 8; i < n_items; i += HEAD_STEP)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(items + i) : "memory");
}

/* Every lane of the warp calls this. A `head_dim` of 0 reads nothing. */
DEVICE void read_head(float *head, const bf16 *from, int head_dim, const float *norm, float eps)
{
    float squares = 0, x[8], weight[8];
    for (int column = threadIdx.x * 8; column < head_dim; column += HEAD_STEP) {
        load8(x, from + column);
        store8(head + column, x);
        for (int i = 0; i < 8; i++)
            squares = fmaf(x[i], x[i], squares);
    }
    squares = warp_sum<HEAD_LANES>(squares);
    if (!norm)
        return;
    float scale = rsqrtf(squares / head_dim + eps);
    for (int column = threadIdx.x * 8; column < head_dim; column += HEAD_STEP) {
        load8(x, head + column);
        load8(weight, norm + column);
        for (int i = 0; i < 8; i++)
            x[i] = weight[i] * (x[i] * scale);
        store8(head + column, x);
    }
}

DEVICE void rotate(float *channels, const float *angles, int n_pairs, bool adjacent)
{
#pragma unroll 4
    for (int pair = threadIdx.x; pair < n_pairs; pair += HEAD_LANES) {
        int first = adjacent ? 2 * pair : pair, second = first + (adjacent ? 1 : n_pairs);
        float cosine = angles[pair], sine = angles[n_pairs + pair], a = channels[first], b = channels[second];
        channels[first] = fmaf(a, cosine, -b * sine);
        channels[second] = fmaf(b, cosine, a * sine);
    }
}

/* NULL for a padding row. */
DEVICE bf16 *cache_row(const paged_kv &kv, int64_t row)
{
    int position = kv.positions[row], table = kv.tables[row];
    if (position == NO_POSITION)
        return nullptr;
    int64_t page = kv.pages[table + position / PAGE_TOKENS];
    return kv.cache + (page * PAGE_TOKENS + position % PAGE_TOKENS) * kv.row_width;
}

static __global__ void __launch_bounds__(HEAD_LANES *BLOCK_HEADS)
    kv_write_kernel(const __grid_constant__ kv_write_op op)
{
    __shared__ __align__(16) float heads[BLOCK_HEADS][MAX_LATENT_RANK];
    float *head = heads[threadIdx.y];
    int64_t row = blockIdx.x;
    int index = blockIdx.y * BLOCK_HEADS + threadIdx.y, s = 0;
    while (s + 1 < op.n_spans && index >= op.spans[s].n_heads)
        index -= op.spans[s++].n_heads;
    const kv_span &span = op.spans[s];
    int head_dim = index < span.n_heads ? span.head_dim : 0, start = index * head_dim;
    bool rotated = head_dim > 0 && span.rotate_from != NOT_ROTATED;
    const float *angles = op.angles + row * 2 * op.n_pairs;
    bf16 *from = span.rows + row * span.stride + start, *to = from;

    prefetch(span.norm, span.norm ? head_dim : 0);
    await_inputs();
    prefetch(angles, rotated ? 2 * op.n_pairs : 0);
    prefetch((const float *)from, head_dim / 2);
    if (span.cache_column != NOT_CACHED && (to = cache_row(op.kv, row)))
        to += span.cache_column + start;

    read_head(head, from, head_dim, span.norm, op.eps);
    __syncwarp();
    if (rotated)
        rotate(head + span.rotate_from, angles, op.n_pairs, op.adjacent_pairs);
    __syncwarp();
    for (int column = threadIdx.x * 8; to && column < head_dim; column += HEAD_STEP) {
        float x[8];
        load8(x, head + column);
        store8(to + column, x);
    }
}

void cuda_kv_write(const kv_write_op *op, cudaStream_t stream)
{
    int n_heads = 0;
    for (int s = 0; s < op->n_spans; s++) {
        CHECK(op->spans[s].head_dim % WIDTH_ALIGN == 0 && op->spans[s].head_dim <= MAX_LATENT_RANK);
        n_heads += op->spans[s].n_heads;
    }
    launch(kv_write_kernel, dim3(op->n_rows, CEIL_DIV(n_heads, BLOCK_HEADS)), dim3(HEAD_LANES, BLOCK_HEADS),
           0, stream, *op);
}
