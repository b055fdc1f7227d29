/* Attention over a window and compressed rows, on any GPU. */
#include "backend/cuda/attention/block.cuh"
#include "backend/cuda/attention/fp8.cuh"
#include "backend/cuda/attention/window.cuh"

template <bool FP8> using window_shape = decode_shape<MAX_LATENT_RANK, MAX_LATENT_RANK, 32, 4, 1, FP8>;

/* Gathers a row's keys into tiles. A warp brings four keys of each tile, and its lanes look up those of eight
 * tiles at once. FP8 rows are widened in place, as in attention_fp8.cuh. */
template <typename Shape> struct key_gatherer {
    using tile = shared_tile<Shape::WIDTH>;
    static constexpr int WARP_KEYS = Shape::KEYS / Shape::WARPS, KEY_LANES = WARP / WARP_KEYS;
    static constexpr int LANE_CODES = 16, CODE_STEP = KEY_LANES * LANE_CODES, PLAIN_STEP = KEY_LANES * 8;

    const window_attention_op &op;
    int row, next_key, end_key;
    int n_tiles = 0;
    const char *looked_up = nullptr;

    __device__ __forceinline__ void look_up()
    {
        int lane = threadIdx.x % WARP;
        int key =
            next_key + lane / WARP_KEYS * Shape::KEYS + threadIdx.x / WARP * WARP_KEYS + lane % WARP_KEYS;
        looked_up = key < end_key ? window_key(&op, row, key) : nullptr;
    }

    /* One of this warp's keys in the next tile, or NULL past the end. */
    __device__ const char *address_of(int key) const
    {
        return address_in_lane(looked_up, n_tiles % KEY_LANES * WARP_KEYS + key % WARP_KEYS);
    }

    /* Each eight lanes take two keys, so that they cover all the banks. */
    DEVICE int coded_key()
    {
        return threadIdx.x / WARP * WARP_KEYS + threadIdx.x / 4 % WARP_KEYS;
    }

    /* Calls `visit(column, first 16 bytes, second 16 bytes)` for this thread's codes. */
    template <typename Visit> __device__ __forceinline__ void walk_codes(tile keys, Visit visit) const
    {
        int column = (threadIdx.x % WARP / 16 * 4 + threadIdx.x % 4) * LANE_CODES;
        char *first = keys.at(coded_key(), column), *second = keys.at(coded_key(), column + 8);
        unrolled<Shape::WIDTH / CODE_STEP>([&](int step) {
            int across = step * CODE_STEP, offset = tile::offset(0, across);
            if (column + across < op.compressed.fp8.n_coded)
                visit(column + across, first + offset, second + offset);
        });
    }

    __device__ __forceinline__ void copy_codes(tile to) const
    {
        const char *from = address_of(coded_key());
        walk_codes(to, [&](int column, char *first, char *second) {
            copy_async(shared_address(first), from + column, from);
            copy_word_async(shared_address(second),
                            from + (op.compressed.fp8.scales_at + column / WINDOW_FP8_GROUP * 4), from);
        });
    }

    __device__ __forceinline__ void copy_plain(tile to) const
    {
        const fp8_row &f = op.compressed.fp8;
        int key = threadIdx.x / KEY_LANES, first = threadIdx.x % KEY_LANES * 8 + (Shape::FP8 ? f.n_coded : 0);
        const char *address = address_of(key), *from = address + fp8_row_plain_at(&f, first);
        uint32_t line = shared_address(to.at(key, first));
        for (int across = 0; across < Shape::WIDTH - (Shape::FP8 ? f.n_coded : 0); across += PLAIN_STEP)
            copy_async(line + tile::offset(0, across), from + across * sizeof(bf16),
                       address && first + across < op.compressed.row_width);
    }

    /* The first tile is brought even if it has no keys. */
    __device__ __forceinline__ void load_next(tile to)
    {
        if (next_key < max(end_key, 1)) {
            if constexpr (Shape::FP8)
                copy_codes(to);
            copy_plain(to);
            next_key += Shape::KEYS;
            if (++n_tiles % KEY_LANES == 0)
                look_up();
        }
        copy_commit();
    }

    /* Between `copy_wait` and the barrier that follows it. */
    __device__ __forceinline__ void decode(tile keys) const
    {
        walk_codes(keys, [&](int, char *first, char *second) {
            widen_codes(first, second, scale_pair(*reinterpret_cast<const uint32_t *>(second)));
        });
    }
};

template <typename Shape, int BANDS>
DEVICE void start_rows(decode_block<Shape, BANDS> &block, const window_attention_op &op, const portion &work)
{
    block.clear_total();
    unrolled<BANDS>([&](int band) {
        int head = block.head_of(band * MMA_SIDE + threadIdx.x / block.ROW_THREADS);
        block.position[band] = work.length - 1;
        block.stats[band] = {NO_PEAK, 0};
        block.total_stats[band] = window_first_stats(op, work, head);
    });
}

template <typename Shape, int BANDS> DEVICE void rotate_totals(decode_block<Shape, BANDS> &block)
{
    constexpr int PIECES = 2 * decode_block<Shape, BANDS>::VALUE_STEPS;
    unrolled<PIECES, 2 * BANDS>([&](int piece, int i) {
        float *pair = block.total_sums[i / 2][piece] + i % 2 * 2;
        rotate_back(block.p, block.group, (block.warp() * PIECES + piece) * 8 + lane_column(), pair[0],
                    pair[1]);
    });
}

/* A stage is loaded again once the next one's first barrier
 * shows it to be free, so some warps widen codes while others still multiply. */
template <typename Shape, int BANDS>
static __global__ void __launch_bounds__(Shape::THREADS, 1)
    window_kernel(const __grid_constant__ decode_params p, const __grid_constant__ window_attention_op op)
{
    extern __shared__ __align__(128) char window_memory[];
    int row = window_group(p), first_head = blockIdx.x % p.n_row_tiles * BANDS * MMA_SIDE;
    decode_block<Shape, BANDS> block = {
        p,
        *reinterpret_cast<decode_exchange<Shape, BANDS> *>(window_memory + p.n_stages * Shape::STAGE_BYTES),
        row, 0, first_head};
    auto stage_tile = [&](int stage) {
        return shared_tile<Shape::WIDTH>{window_memory + stage * Shape::STAGE_BYTES};
    };

    await_inputs();
    portion work = window_portion(p, op, 0);
    if (!begin_portion(p, work))
        return;
    int key = split_start(p.first_level, work.first_split), end_key = portion_end_key(p, work);
    key_gatherer<Shape> gatherer = {op, row, key, min(end_key, work.length)};
    block.load_queries();
    gatherer.look_up();
#pragma unroll 1
    for (int stage = 0; stage + 1 < p.n_stages; stage++)
        gatherer.load_next(stage_tile(stage));
    start_rows(block, op, work);
    bool leaves_parts = BANDS == 1 && work.n_folded < work.n_splits;

    for (int split = work.first_split, stage = 0, idle = p.n_stages - 1; split < work.end_split; split++) {
        for (int split_end = min(split_start(p.first_level, split + 1), end_key); key < split_end;
             key += Shape::KEYS) {
            await_oldest_stage<1>(p.n_stages);
            if constexpr (Shape::FP8)
                gatherer.decode(stage_tile(stage));
            __syncthreads();
            gatherer.load_next(stage_tile(idle));
            block.attend(stage_tile(stage), key, split_end);
            idle = stage;
            stage = stage + 1 == p.n_stages ? 0 : stage + 1;
        }
        block.fold_split_sums();
        if (leaves_parts && split + 1 >= work.n_folded) {
            block.write_total(split + 1 - work.n_folded, false);
            block.clear_total();
        }
    }
    if (!leaves_parts) {
        rotate_totals(block);
        block.write_total(0, true);
    }
}

template <typename Shape, int BANDS>
static void launch_window(cuda_attention *a, const window_attention_op *op)
{
    attention_op dense = as_decode(op, 0, op->at.n_rows);
    decode_params p = plan_blocks<Shape, BANDS>(a, &dense, 1);
    p.max_parts = BANDS > 1 ? 1 : p.max_parts; /* One band is chosen while processors would stand idle. */
    plan_window(p, op, 0);
    launch(window_kernel<Shape, BANDS>, decode_grid(p), Shape::THREADS, block_bytes<Shape, BANDS>(p),
           a->stream, p, *op);
    cuda_decode_merge(a, p);
}

/* A head meets the same instructions in either band, so their number may follow the batch. */
template <typename Shape> static void launch_bands(cuda_attention *a, const window_attention_op *op)
{
    if (op->n_heads <= MMA_SIDE || op->at.n_rows * CEIL_DIV(op->n_heads, MMA_SIDE) <= a->n_processors)
        launch_window<Shape, 1>(a, op);
    else
        launch_window<Shape, 2>(a, op);
}

void cuda_window_attention(cuda_attention *attention, const window_attention_op *op)
{
    const fp8_row &f = op->compressed.fp8;
    CHECK(f.n_coded % WINDOW_FP8_GROUP == 0 && (f.n_coded == 0 || f.group_width == WINDOW_FP8_GROUP));
    if (op->at.n_rows == 0)
        return;
    if (cuda_latent_takes(op))
        cuda_latent_window(attention, op);
    else if (kv_is_fp8(&op->compressed))
        launch_bands<window_shape<true>>(attention, op);
    else
        launch_bands<window_shape<false>>(attention, op);
}
