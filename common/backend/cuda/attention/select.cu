/* The indexer of sparse attention: ranks a row's keys, lists the best, and copies their cached rows. */
#include "backend/cuda/attention/fp8.cuh"
#include "backend/cuda/kernels.h"

constexpr int RANK_WARPS = 4, RANK_BLOCKS = 1024, LIST_THREADS = 1024, COPY_WARPS = 8;
constexpr int LANE_KEYS = WARP / 8, LIST_BATCH = 8; /* whose loads are in flight together */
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

/* Eight heads of a row in shared memory, as each lane takes them. Absent channels and heads are zeros. */
struct head_tile {
    uint4 queries[PIECES][WARP];
    float weights[8];
};

DEVICE void stage_heads(head_tile *tiles, const select_rows_op &op, int64_t row)
{
    int dim = op.keys.row_width, lane = threadIdx.x % WARP;
    for (int first = threadIdx.x / WARP * 8; first < op.n_heads; first += RANK_WARPS * 8) {
        int head = first + lane_row();
        const bf16 *q = op.q + row * op.q_stride + head * dim;
        unrolled<PIECES>([&](int piece) {
            copy_async(shared_address(&tiles[first / 8].queries[piece][lane]), q + piece_column(piece),
                       head < op.n_heads && piece_column(piece) < dim);
        });
    }
    copy_commit();
    for (int head = threadIdx.x; head < ROUND_UP(op.n_heads, 8); head += RANK_WARPS * WARP)
        tiles[head / 8].weights[head % 8] =
            head < op.n_heads ? bf16_to_float(op.weights[row * op.weight_stride + head]) : 0;
    copy_wait<0>();
    __syncthreads();
}

/* Without branches, so that the loads of all a lane's keys are in flight together. */
template <bool FP8> DEVICE void load_key(uint4 (&to)[PIECES], const paged_kv &keys, const char *row)
{
    uint32_t scales = FP8 ? scale_pair(*reinterpret_cast<const uint32_t *>(row + keys.fp8.scales_at)) : 0;
    unrolled<PIECES>([&](int piece) {
        int column = min(piece_column(piece), keys.row_width - 8); /* Repeats meet queries of zero. */
        if constexpr (FP8) {
            uint2 codes = *reinterpret_cast<const uint2 *>(row + column);
            to[piece] = decode_eight(codes.x, codes.y, scales);
        } else {
            to[piece] = *reinterpret_cast<const uint4 *>(row + column * sizeof(bf16));
        }
    });
}

/* Adds eight heads' terms to the scores of this lane's keys. */
DEVICE void score_heads(float (&scores)[LANE_KEYS], const head_tile &heads,
                        const uint4 (&keys)[LANE_KEYS][PIECES])
{
    float products[LANE_KEYS / 2][4] = {};
    unrolled<PIECES>([&](int piece) {
        uint4 b = heads.queries[piece][threadIdx.x % WARP];
        unrolled<LANE_KEYS / 2>([&](int i) {
            uint4 upper = keys[2 * i][piece], lower = keys[2 * i + 1][piece];
            mma_bf16(products[i], {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
            mma_bf16(products[i], {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
        });
    });
    unrolled<LANE_KEYS, 2>([&](int key, int i) {
        float product = products[key / 2][key % 2 * 2 + i];
        scores[key] = fmaf(heads.weights[lane_column() + i], product < 0 ? 0 : product, scores[key]);
    });
}

/* The grid is blocks by rows. A warp ranks as many keys at a time as it has lanes to look them up. */
template <bool FP8>
static __global__ void __launch_bounds__(RANK_WARPS *WARP, 4)
    rank_kernel(const __grid_constant__ select_rows_op op)
{
    extern __shared__ head_tile head_tiles[];
    await_inputs();
    int row = blockIdx.y, last = kv_rows_seen(&op.keys, row) - 1;
    if (last < op.max_chosen || (int)blockIdx.x * RANK_WARPS * WARP > last)
        return;
    stage_heads(head_tiles, op, row);
    for (int first = (blockIdx.x * RANK_WARPS + threadIdx.x / WARP) * WARP; first <= last;
         first += gridDim.x * RANK_WARPS * WARP) {
        uint4 keys[LANE_KEYS][PIECES];
        float scores[LANE_KEYS] = {};
        const char *own = kv_row_at(&op.keys, row, min(first + (int)threadIdx.x % WARP, last));
        unrolled<LANE_KEYS>(
            [&](int i) { load_key<FP8>(keys[i], op.keys, address_in_lane(own, i * 8 + lane_row())); });
#pragma unroll 2
        for (int tile = 0; tile * 8 < op.n_heads; tile++)
            score_heads(scores, head_tiles[tile], keys);
        unrolled<LANE_KEYS>([&](int i) {
            int key = first + i * 8 + lane_row();
            uint32_t rank = float_sort_key(warp_sum<4>(scores[i]));
            if (key <= last && threadIdx.x % 4 == 0)
                ranks_of(op, row)[key] = rank;
        });
    }
}

/* Each warp of a listing block has a run of the keys, and calls `visit(key, rank, is present)` in order. */
template <typename Visit> DEVICE void walk_ranks(const uint32_t *ranks, int n_keys, Visit visit)
{
    int run = CEIL_DIV(n_keys, LIST_THREADS) * WARP, start = threadIdx.x / WARP * run;
    int end = min(start + run, n_keys);
    for (int first = start; first < end; first += LIST_BATCH * WARP) {
        int key = first + threadIdx.x % WARP;
        uint32_t batch[LIST_BATCH];
        unrolled<LIST_BATCH>([&](int i) { batch[i] = key + i * WARP < end ? ranks[key + i * WARP] : 0; });
        unrolled<LIST_BATCH>([&](int i) { visit(key + i * WARP, batch[i], key + i * WARP < end); });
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
        walk_ranks(ranks, n_keys, [&](int, uint32_t rank, bool present) {
            if (present && (rank & known) == least)
                atomicAdd(&shared.counts[(rank >> shift) % N_DIGITS], 1);
        });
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

DEVICE void list_chosen(list_memory &shared, const uint32_t *ranks, int n_keys, int32_t *list)
{
    uint32_t least = shared.least, lanes_before = (1u << threadIdx.x % WARP) - 1;
    int n_ties = shared.n_ties, n_higher = 0, n_tied = 0, total;
    walk_ranks(ranks, n_keys, [&](int, uint32_t rank, bool present) {
        n_higher += present && rank > least;
        n_tied += present && rank == least;
    });
    /* From here on, they count the keys before those that the warp has come to. */
    n_higher = __shfl_sync(ALL_LANES, block_prefix(n_higher, shared.warp_totals, total), 0);
    __syncthreads();
    n_tied = __shfl_sync(ALL_LANES, block_prefix(n_tied, shared.warp_totals, total), 0);
    walk_ranks(ranks, n_keys, [&](int key, uint32_t rank, bool present) {
        bool is_higher = present && rank > least, is_tied = present && rank == least;
        uint32_t higher = __ballot_sync(ALL_LANES, is_higher), tied = __ballot_sync(ALL_LANES, is_tied);
        int ties_before = n_tied + __popc(tied & lanes_before);
        if (is_higher || (is_tied && ties_before < n_ties))
            list[n_higher + __popc(higher & lanes_before) + min(ties_before, n_ties)] = key;
        n_higher += __popc(higher), n_tied += __popc(tied);
    });
}

static __global__ void __launch_bounds__(LIST_THREADS) list_kernel(const __grid_constant__ select_rows_op op)
{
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
    list_chosen(shared, ranks, n_keys, list);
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
    int n_blocks = MIN(CEIL_DIV(op->max_keys, RANK_WARPS * WARP), CEIL_DIV(RANK_BLOCKS, op->n_rows));
    launch(kv_is_fp8(&op->keys) ? rank_kernel<true> : rank_kernel<false>, dim3(n_blocks, op->n_rows),
           RANK_WARPS * WARP, CEIL_DIV(op->n_heads, 8) * sizeof(head_tile), stream, *op);
    launch(list_kernel, op->n_rows, LIST_THREADS, 0, stream, *op);
    if (op->out)
        launch(copy_kernel, dim3(CEIL_DIV(op->max_chosen, COPY_WARPS), op->n_rows), COPY_WARPS * WARP, 0,
               stream, *op);
}
