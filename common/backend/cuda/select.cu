/* The indexer of sparse attention: ranks a row's keys, lists the best, and copies their cached rows. */
#include "backend/cuda/attention_fp8.cuh"
#include "backend/cuda/kernels.h"

constexpr int RANK_WARPS = 4, RANK_BLOCKS = 1024, LIST_THREADS = 1024, COPY_WARPS = 8;
constexpr int DIGIT_BITS = 8, N_DIGITS = 1 << DIGIT_BITS;

/* A lane takes eight adjacent channels of each piece, of keys and queries alike, as two tensor-core steps. */
constexpr int PIECE = 32, PIECES = MAX_INDEX_DIM / PIECE;

DEVICE uint32_t *ranks_of(const select_rows_op &op, int row)
{
    return op.scratch + (size_t)row * op.max_keys;
}

DEVICE int piece_column(int piece)
{
    return piece * PIECE + threadIdx.x % 4 * 8;
}

DEVICE void load_key(uint4 (&to)[PIECES], const paged_kv &keys, const char *row)
{
    uint32_t scale = kv_is_fp8(&keys) ? *reinterpret_cast<const uint32_t *>(row + keys.fp8.scales_at) : 0;
    unrolled<PIECES>([&](int piece) {
        int column = piece_column(piece);
        if (column >= keys.row_width) {
            to[piece] = {};
        } else if (kv_is_fp8(&keys)) {
            uint2 codes = *reinterpret_cast<const uint2 *>(row + column);
            to[piece] = decode_eight(codes.x, codes.y, (scale & 0xffff0000) | scale >> 16);
        } else {
            to[piece] = *reinterpret_cast<const uint4 *>(row + column * sizeof(bf16));
        }
    });
}

/* Adds eight heads' terms to the scores of this lane's two keys. */
DEVICE void score_heads(float (&scores)[2], const select_rows_op &op, int64_t row, int first_head,
                        const uint4 (&keys)[2][PIECES])
{
    int dim = op.keys.row_width;
    const bf16 *q = op.q + row * op.q_stride + min(first_head + lane_row(), op.n_heads - 1) * dim;
    float products[4] = {};
    unrolled<PIECES>([&](int piece) {
        int column = piece_column(piece);
        uint4 b = column < dim ? *reinterpret_cast<const uint4 *>(q + column) : uint4{};
        uint4 upper = keys[0][piece], lower = keys[1][piece];
        mma_bf16(products, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
        mma_bf16(products, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
    });
    unrolled<4>([&](int i) {
        int head = first_head + lane_column() + i % 2;
        if (head < op.n_heads)
            scores[i / 2] = fmaf(bf16_to_float(op.weights[row * op.weight_stride + head]),
                                 products[i] < 0 ? 0 : products[i], scores[i / 2]);
    });
}

/* The grid is blocks by rows, and a warp ranks 16 keys at a time. */
static __global__ void __launch_bounds__(RANK_WARPS *WARP)
    rank_kernel(const __grid_constant__ select_rows_op op)
{
    await_inputs();
    int row = blockIdx.y, last = kv_rows_seen(&op.keys, row) - 1;
    if (last < op.max_chosen)
        return;
    for (int first = (blockIdx.x * RANK_WARPS + threadIdx.x / WARP) * MMA_SIDE; first <= last;
         first += gridDim.x * RANK_WARPS * MMA_SIDE) {
        uint4 keys[2][PIECES];
        float scores[2] = {};
        unrolled<2>([&](int half) {
            load_key(keys[half], op.keys, kv_row_at(&op.keys, row, min(first + half * 8 + lane_row(), last)));
        });
        for (int head = 0; head < op.n_heads; head += 8)
            score_heads(scores, op, row, head, keys);
        unrolled<2>([&](int half) {
            int key = first + half * 8 + lane_row();
            uint32_t rank = float_sort_key(warp_sum<4>(scores[half]));
            if (key <= last && threadIdx.x % 4 == 0)
                ranks_of(op, row)[key] = rank;
        });
    }
}

struct list_memory {
    int counts[N_DIGITS], warp_totals[WARP];
    uint32_t least; /* of the chosen ranks */
    int n_ties;     /* how many of those equal it */
};

/* Digit by digit, from the highest. */
DEVICE void find_least_chosen(list_memory &shared, const uint32_t *ranks, int n_keys, int n_wanted)
{
    uint32_t least = 0, known = 0;
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        int digit = N_DIGITS - 1 - (int)threadIdx.x, total;
        if (digit >= 0)
            shared.counts[digit] = 0;
        __syncthreads();
        for (int key = threadIdx.x; key < n_keys; key += LIST_THREADS)
            if ((ranks[key] & known) == least)
                atomicAdd(&shared.counts[(ranks[key] >> shift) % N_DIGITS], 1);
        __syncthreads();
        int count = digit >= 0 ? shared.counts[digit] : 0;
        int n_higher = block_prefix(count, shared.warp_totals, total);
        if (digit >= 0 && n_higher < n_wanted && n_wanted <= n_higher + count) {
            shared.least = least | (uint32_t)digit << shift;
            shared.n_ties = n_wanted - n_higher;
        }
        __syncthreads();
        least = shared.least, n_wanted = shared.n_ties;
        known |= (N_DIGITS - 1u) << shift;
    }
}

static __global__ void __launch_bounds__(LIST_THREADS) list_kernel(const __grid_constant__ select_rows_op op)
{
    constexpr int TIE = 1 << 16; /* one prefix sum counts both higher ranks and ties */
    __shared__ list_memory shared;
    await_inputs();
    int row = blockIdx.x, n_keys = kv_rows_seen(&op.keys, row);
    int32_t *list = op.chosen + (size_t)row * op.max_chosen;
    if (threadIdx.x == 0)
        op.last_chosen[row] = min(n_keys, op.max_chosen) - 1;
    if (n_keys <= op.max_chosen) {
        for (int key = threadIdx.x; key < n_keys; key += LIST_THREADS)
            list[key] = key;
        return;
    }
    const uint32_t *ranks = ranks_of(op, row);
    find_least_chosen(shared, ranks, n_keys, op.max_chosen);
    for (int first = 0, n_higher = 0, n_tied = 0; first < n_keys; first += LIST_THREADS) {
        int key = first + threadIdx.x, total;
        int own = key >= n_keys || ranks[key] < shared.least ? 0 : ranks[key] == shared.least ? TIE : 1;
        int before = block_prefix(own, shared.warp_totals, total), ties_before = n_tied + before / TIE;
        if (own == 1 || (own == TIE && ties_before < shared.n_ties))
            list[n_higher + before % TIE + min(ties_before, shared.n_ties)] = key;
        n_higher += total % TIE, n_tied += total / TIE;
        __syncthreads();
    }
}

/* A warp copies one cached row. */
static __global__ void __launch_bounds__(COPY_WARPS *WARP)
    copy_kernel(const __grid_constant__ select_rows_op op)
{
    await_inputs();
    int row = blockIdx.y, index = blockIdx.x * COPY_WARPS + threadIdx.x / WARP;
    if (index > op.last_chosen[row])
        return;
    int position = op.chosen[(size_t)row * op.max_chosen + index];
    auto *from = reinterpret_cast<const uint4 *>(kv_row_at(&op.rows, row, position));
    auto *to = reinterpret_cast<uint4 *>(select_output(&op, row, index));
    for (int i = threadIdx.x % WARP; i < select_row_bytes(&op) / (int)sizeof(uint4); i += WARP)
        to[i] = from[i];
}

void cuda_select_rows(const select_rows_op *op, cudaStream_t stream)
{
    if (op->n_rows == 0)
        return;
    int n_blocks = MIN(CEIL_DIV(op->max_keys, RANK_WARPS * MMA_SIDE), CEIL_DIV(RANK_BLOCKS, op->n_rows));
    launch(rank_kernel, dim3(n_blocks, op->n_rows), RANK_WARPS * WARP, 0, stream, *op);
    launch(list_kernel, op->n_rows, LIST_THREADS, 0, stream, *op);
    if (op->out)
        launch(copy_kernel, dim3(CEIL_DIV(op->max_chosen, COPY_WARPS), op->n_rows), COPY_WARPS * WARP, 0,
               stream, *op);
}
