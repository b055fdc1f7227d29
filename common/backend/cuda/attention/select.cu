/* The indexer of sparse attention, part one: ranks the keys that each row sees.
 *
 * A block keeps the queries of a few rows in shared memory. Each of its warps brings 16 keys at a time into
 * registers, as the left operand, and multiplies them by the heads of all those rows that share the sequence.
 * So a key's products with a row's heads end up in four lanes. */
#include "backend/cuda/attention/fp8.cuh"
#include "backend/cuda/kernels.h"

constexpr int RANK_THREADS = 2 * GROUP_THREADS, BLOCK_KEYS = RANK_THREADS / WARP * MMA_SIDE;
constexpr int TILE_HEADS = 64, MAX_TILES = 6;

/* A lane takes eight adjacent channels of each piece of a key, as two tensor-core steps. The channels of the
 * queries are reordered to match. */
constexpr int PIECE = 32, PIECES = MAX_INDEX_DIM / PIECE, STEPS = 2 * PIECES;
static_assert(RANK_THREADS == TILE_HEADS * PIECES);

/* Absent channels and heads are zeros. */
struct head_tile {
    char panels[MAX_INDEX_DIM / LINE_ITEMS][TILE_HEADS * LINE_BYTES];
};

struct rank_memory {
    float4 weights[MAX_TILES][TILE_HEADS / MMA_SIDE][4]; /* as each of four lanes takes them */
    int n_keys[MAX_TILES], tables[MAX_TILES];            /* of each row; no keys if it has no choice */
};

DEVICE int tiles_per_row(const select_rows_op &op)
{
    return CEIL_DIV(op.n_heads, TILE_HEADS);
}

DEVICE void stage_heads(head_tile &tile, float *weights, const select_rows_op &op, int64_t row,
                        int first_head)
{
    int dim = op.keys.row_width, line = threadIdx.x / PIECES, piece = threadIdx.x % PIECES;
    int head = first_head + line;
    const bf16 *q = op.q + row * op.q_stride + head * dim + piece * PIECE;
    uint4 in[4];
    unrolled<4>([&](int i) {
        in[i] = head < op.n_heads && piece * PIECE + i * 8 < dim ? reinterpret_cast<const uint4 *>(q)[i]
                                                                 : uint4{};
    });
    float weight = head < op.n_heads ? bf16_to_float(op.weights[row * op.weight_stride + head]) : 0;
    auto place = [&](int i) {
        return reinterpret_cast<uint4 *>(tile.panels[piece / 2] + piece_offset(line, piece % 2 * 4 + i));
    };
    *place(0) = {in[0].x, in[1].x, in[2].x, in[3].x};
    *place(1) = {in[0].y, in[1].y, in[2].y, in[3].y};
    *place(2) = {in[0].z, in[1].z, in[2].z, in[3].z};
    *place(3) = {in[0].w, in[1].w, in[2].w, in[3].w};
    if (piece == 0)
        weights[line / 16 * 16 + line % 8 / 2 * 4 + line / 8 % 2 * 2 + line % 2] = weight;
}

/* Without branches, so that the loads of both a lane's keys are in flight together. */
template <bool FP8>
DEVICE void load_key(uint32_t (&to)[STEPS][4], int half, const paged_kv &keys, const char *row)
{
    uint32_t scales = FP8 ? scale_pair(*reinterpret_cast<const uint32_t *>(row + keys.fp8.scales_at)) : 0;
    unrolled<PIECES>([&](int piece) {
        /* Repeats meet queries of zero. */
        int column = min(piece * PIECE + (int)threadIdx.x % 4 * 8, keys.row_width - 8);
        uint4 items;
        if constexpr (FP8) {
            uint2 codes = *reinterpret_cast<const uint2 *>(row + column);
            items = decode_eight(codes.x, codes.y, scales);
        } else {
            items = *reinterpret_cast<const uint4 *>(row + column * sizeof(bf16));
        }
        to[2 * piece][half] = items.x, to[2 * piece][2 + half] = items.y;
        to[2 * piece + 1][half] = items.z, to[2 * piece + 1][2 + half] = items.w;
    });
}

DEVICE void multiply(float (&products)[TILE_HEADS / 8][4], uint32_t (&keys)[STEPS][4], const head_tile &heads)
{
    constexpr int PANEL_BYTES = sizeof heads.panels[0];
    uint32_t first = shared_address(&heads);
    if constexpr (HAS_WARP_GROUPS) {
        uint64_t lines = describe_lines(agreed(first));
        auto of_step = [&](int step) { return lines + ((step / 4 * PANEL_BYTES + step % 4 * 32) >> 4); };
        pin(products);
        pin(keys);
        group_begin();
        unrolled<STEPS>([&](int step) {
            if (step == 0)
                group_mma<false, false>(products, keys[step], lines);
            else
                group_mma(products, keys[step], of_step(step));
        });
        group_finish();
        pin(products);
    } else {
        unrolled<TILE_HEADS / 8, 4>([&](int eight, int i) { products[eight][i] = 0; });
        unrolled<PIECES, TILE_HEADS / 8>([&](int piece, int eight) {
            uint32_t q[4], lane = threadIdx.x % WARP;
            load_tiles(q, first + piece / 2 * PANEL_BYTES + eight * 8 * LINE_BYTES +
                              piece_offset(lane % 8, piece % 2 * 4 + lane / 8));
            mma_bf16(products[eight], keys[2 * piece], q[0], q[1]);
            mma_bf16(products[eight], keys[2 * piece + 1], q[2], q[3]);
        });
    }
}

/* NaN stays NaN. */
DEVICE float positive_part(float x)
{
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
}

/* Adds this lane's heads' terms to the scores of its two keys, in two chains each. */
DEVICE void weigh_heads(float (&scores)[4], const float (&products)[TILE_HEADS / 8][4],
                        const float4 (&weights)[TILE_HEADS / MMA_SIDE][4])
{
    unrolled<TILE_HEADS / MMA_SIDE>([&](int step) {
        float4 own = weights[step][threadIdx.x % 4];
        unrolled<4>([&](int i) {
            scores[i] = fmaf(i % 2 ? own.y : own.x, positive_part(products[2 * step][i]), scores[i]);
            scores[i] = fmaf(i % 2 ? own.w : own.z, positive_part(products[2 * step + 1][i]), scores[i]);
        });
    });
}

/* For the block's rows [start, end), which belong to one sequence. */
template <bool FP8>
DEVICE void rank_run(const select_rows_op &op, const rank_memory &shared, const head_tile *tiles,
                     int first_row, int start, int end, int n_keys)
{
    int n_tiles = tiles_per_row(op), own = threadIdx.x / WARP * MMA_SIDE + lane_row();
    int group_start = warp_index() / 4 * 4 * MMA_SIDE;
    int apart = gridDim.x * BLOCK_KEYS;
    /* Lanes look up each of the warp's keys twice, and ask the L2 cache for half of it. */
    auto look_up = [&](int first) {
        int key = first + threadIdx.x / WARP * MMA_SIDE + threadIdx.x % MMA_SIDE;
        const char *row = kv_row_at(&op.keys, first_row + start, min(key, n_keys - 1));
        prefetch_line(row + threadIdx.x % WARP / MMA_SIDE * (kv_row_bytes(&op.keys) - op.keys.gap_bytes - 1));
        return row;
    };
    const char *looked_up = look_up(blockIdx.x * BLOCK_KEYS);
    for (int first = blockIdx.x * BLOCK_KEYS; first + group_start < n_keys; first += apart) {
        uint32_t keys[STEPS][4];
        const char *upper_key = address_in_lane(looked_up, lane_row()),
                   *lower_key = address_in_lane(looked_up, lane_row() + 8);
        load_key<FP8>(keys, 0, op.keys, upper_key);
        load_key<FP8>(keys, 1, op.keys, lower_key);
        looked_up = look_up(first + apart);
        bool takes_second = threadIdx.x % 2;
        int key = first + own + takes_second * 8;
        uint32_t *rank = op.scratch + (size_t)(first_row + start) * op.max_keys + key;
        for (int row = start; row < end; row++, rank += op.max_keys) {
            float scores[4] = {};
#pragma unroll 1
            for (int tile = row * n_tiles; tile < (row + 1) * n_tiles; tile++) {
                float products[TILE_HEADS / 8][4];
                multiply(products, keys, tiles[tile]);
                weigh_heads(scores, products, shared.weights[tile]);
            }
            float upper = scores[0] + scores[1], lower = scores[2] + scores[3];
            float score =
                (takes_second ? lower : upper) + __shfl_xor_sync(ALL_LANES, takes_second ? upper : lower, 1);
            score += __shfl_xor_sync(ALL_LANES, score, 2);
            if (threadIdx.x % 4 < 2 && key < shared.n_keys[row])
                *rank = float_sort_key(score);
        }
    }
}

/* The grid is shares of the keys by tiles of rows. The last rows, which see most keys, start first. */
template <bool FP8>
static __global__ void __launch_bounds__(RANK_THREADS, 2)
    rank_kernel(const __grid_constant__ select_rows_op op, int block_rows)
{
    extern __shared__ __align__(1024) head_tile head_tiles[];
    int first_row = (gridDim.y - 1 - blockIdx.y) * block_rows,
        n_rows = min(block_rows, op.n_rows - first_row);
    int n_tiles = tiles_per_row(op), n_own = 0;
    auto &shared = *reinterpret_cast<rank_memory *>(head_tiles + block_rows * n_tiles);
    if ((int)threadIdx.x < n_rows) { /* Positions are older than any kernel nearby. */
        n_own = kv_rows_seen(&op.keys, first_row + threadIdx.x);
        shared.n_keys[threadIdx.x] = n_own = n_own > op.max_chosen ? n_own : 0;
        shared.tables[threadIdx.x] = op.keys.tables[first_row + threadIdx.x];
    }
    bool has_work = __syncthreads_or(n_own > (int)blockIdx.x * BLOCK_KEYS);
    await_inputs();
    if (!has_work)
        return;
#pragma unroll 3
    for (int tile = 0; tile < n_rows * n_tiles; tile++)
        stage_heads(head_tiles[tile], &shared.weights[tile][0][0].x, op, first_row + tile / n_tiles,
                    tile % n_tiles * TILE_HEADS);
    publish_to_groups();
    __syncthreads();
    for (int start = 0, end = 0; start < n_rows; start = end) {
        int n_keys = 0;
        while (end < n_rows && shared.n_keys[end] > 0 && shared.tables[end] == shared.tables[start])
            n_keys = max(n_keys, shared.n_keys[end++]);
        if (n_keys > 0)
            rank_run<FP8>(op, shared, head_tiles, first_row, start, end, n_keys);
        else
            end++;
    }
}

void cuda_select_rows(const select_rows_op *op, cudaStream_t stream)
{
    int n_tiles = CEIL_DIV(op->n_heads, TILE_HEADS);
    static_assert(MAX_INDEX_HEADS <= MAX_TILES * TILE_HEADS);
    CHECK(op->n_heads <= MAX_INDEX_HEADS && op->max_keys % RANK_ALIGN == 0);
    if (op->n_rows == 0)
        return;
    int block_rows = MAX(1, MIN(op->run_rows, MAX_TILES / n_tiles));
    int n_row_tiles = CEIL_DIV(op->n_rows, block_rows);
    /* Staging is a block's fixed cost, so there are several waves only where rows share much work. */
    int n_blocks = 2 * cuda_attribute(cudaDevAttrMultiProcessorCount) * MIN(CEIL_DIV(op->n_rows, 64), 5);
    int n_shares = MIN(CEIL_DIV(op->max_keys, BLOCK_KEYS), MAX(1, n_blocks / n_row_tiles));
    launch(kv_is_fp8(&op->keys) ? rank_kernel<true> : rank_kernel<false>, dim3(n_shares, n_row_tiles),
           RANK_THREADS, block_rows * n_tiles * sizeof(head_tile) + sizeof(rank_memory), stream, *op,
           block_rows);
    cuda_list_best(op, stream);
}
