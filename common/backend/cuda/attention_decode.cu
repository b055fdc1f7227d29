/* Decode attention, for GQA and for MLA in its absorbed form, on any GPU. */
#include "backend/cuda/attention_fp8.cuh"
#include "backend/cuda/attention_splits.cuh"
#include "backend/cuda/warp_groups.cuh"

constexpr int MAX_STAGES = 4;
constexpr size_t MAX_PART_BYTES = 256 << 20;

/* Sizes are padded up to a shape's. Its warps cut a tile into steps of 16 keys, and the depth into slices. */
template <int QK_, int V_, int KEYS_, int SLICES_, int BLOCKS, bool FP8_ = false> struct decode_shape {
    using in_fp8 = decode_shape<QK_, V_, KEYS_, SLICES_, BLOCKS, true>;
    static constexpr bool FP8 = FP8_;
    static constexpr int QK = QK_, V = V_, KEYS = KEYS_, SLICES = SLICES_;
    static constexpr bool LATENT = QK != V; /* Values are the keys' own first columns. */
    static constexpr int WIDTH = LATENT ? QK : QK + V;
    static constexpr int WARPS = KEYS / MMA_SIDE * SLICES, THREADS = WARPS * WARP;
    static constexpr int STAGE_BYTES = KEYS * WIDTH * sizeof(bf16);

    /* The most on one processor. A second band of rows needs the registers of one block. */
    static constexpr int blocks(int bands)
    {
        return BLOCKS > 2 ? BLOCKS + 1 - bands : BLOCKS;
    }
};

/* What the three phases of a tile hand to each other. Rows are padded against bank conflicts. */
template <typename Shape, int BANDS> struct decode_exchange {
    static constexpr int ROWS = BANDS * MMA_SIDE;
    float scores[Shape::SLICES][ROWS][Shape::KEYS + 8];
    bf16 weights[ROWS][Shape::KEYS + 8];
    struct {
        float rescale;
        fold_step fold;
        float inverse;
    } factors[ROWS];
};

/* One block's work: BANDS × 16 of the (token, head) rows that share a KV head, over a portion of the keys. */
template <typename Shape, int BANDS> struct decode_block {
    using tile = shared_tile<Shape::WIDTH>;
    using coded = coded_part<Shape::KEYS, Shape::V, Shape::THREADS>;
    static constexpr int KEYS = Shape::KEYS, KEY_STEPS = KEYS / MMA_SIDE;
    static constexpr int DEPTH_STEPS = Shape::QK / MMA_SIDE / Shape::SLICES;
    static constexpr int VALUE_STEPS = Shape::V / MMA_SIDE / Shape::WARPS;
    static constexpr int ROW_THREADS = Shape::THREADS / MMA_SIDE, THREAD_PAIRS = KEYS / ROW_THREADS / 2;

    const decode_params &p;
    decode_exchange<Shape, BANDS> &exchange;
    int group, kv_head, first_row;

    uint32_t q[BANDS][DEPTH_STEPS][4];
    int position[BANDS];
    float2 stats[BANDS], total_stats[BANDS]; /* The mass in `stats` is that of this thread's keys alone. */
    float sums[BANDS][2 * VALUE_STEPS][4], total_sums[BANDS][2 * VALUE_STEPS][4];

    DEVICE int warp()
    {
        return threadIdx.x / WARP;
    }

    /* The batch's row for one of the block's, or -1 past the group's end. */
    __device__ int token_of(int row) const
    {
        int token = (first_row + row) / p.heads_per_kv;
        return token < p.op.group_rows ? group * p.op.group_rows + token : -1;
    }

    __device__ int head_of(int row) const
    {
        return kv_head * p.heads_per_kv + (first_row + row) % p.heads_per_kv;
    }

    __device__ size_t item_of(int row, int part) const
    {
        return ((size_t)part * p.op.n_rows + token_of(row)) * p.op.n_heads + head_of(row);
    }

    __device__ __forceinline__ void load_queries()
    {
        const attention_op &op = p.op;
        /* In FP8 the latent is padded to its full width, and the rotary channels follow that. */
        constexpr bool HAS_GAP = Shape::LATENT && Shape::FP8;
        int own_dim = Shape::LATENT ? op.v_dim : op.qk_dim, rope_at = HAS_GAP ? Shape::V : own_dim;
        int all_dim = HAS_GAP ? rope_at + op.rope_dim : Shape::LATENT ? op.kv.row_width : own_dim;
        unrolled<BANDS, 2>([&](int band, int half) {
            int row = band * MMA_SIDE + half * 8 + lane_row(), token = token_of(row), head = head_of(row);
            const bf16 *own = op.q + (int64_t)token * op.q_stride + head * own_dim;
            const bf16 *rope =
                op.q_rope + (int64_t)token * op.q_rope_stride + head * op.q_rope_step - rope_at;
            unrolled<DEPTH_STEPS, 2>([&](int step, int side) {
                int column =
                    (step * Shape::SLICES + warp() / KEY_STEPS) * MMA_SIDE + side * 8 + lane_column();
                const bf16 *pair = (Shape::LATENT && column >= own_dim ? rope : own) + column;
                bool in_gap = HAS_GAP && column >= own_dim && column < rope_at;
                q[band][step][2 * side + half] =
                    token >= 0 && column < all_dim && !in_gap ? *reinterpret_cast<const uint32_t *>(pair) : 0;
            });
        });
        unrolled<BANDS>([&](int band) {
            int token = token_of(band * MMA_SIDE + threadIdx.x / ROW_THREADS);
            position[band] = token >= 0 ? op.kv.positions[token] : NO_POSITION;
        });
    }

    __device__ __forceinline__ void load_keys(tile to, const bf16 *rows, int n_keys) const
    {
        const attention_op &op = p.op;
        const bf16 *keys = rows + kv_head * op.qk_dim, *values = keys + op.kv.row_width / 2;
        int width = Shape::LATENT ? op.kv.row_width : op.qk_dim;
        to.template fill_columns<KEYS, Shape::THREADS>([&](int column) {
            bool is_key = column < Shape::QK;
            column -= is_key ? 0 : Shape::QK;
            return column_source{(is_key ? keys : values) + column, op.kv.row_width,
                                 column < width ? n_keys : 0};
        });
    }

    __device__ coded_columns coded_keys() const
    {
        return Shape::LATENT ? coded_columns::latent(p.op.kv.fp8, 0)
                             : coded_columns::head(p.op.kv.fp8, kv_head);
    }

    __device__ coded_columns coded_values() const
    {
        return coded_columns::head(p.op.kv.fp8, p.op.n_kv_heads + kv_head);
    }

    __device__ __forceinline__ void load_coded_keys(tile to, const bf16 *rows, int n_keys) const
    {
        const fp8_row &f = p.op.kv.fp8;
        coded::fill(to, 0, f, coded_keys(), rows, n_keys);
        if constexpr (Shape::LATENT) {
            static_assert(Shape::THREADS * 8 == KEYS * MAX_LATENT_ROPE);
            int row = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
            copy_async(shared_address(to.at(row, Shape::V + column)),
                       rows + ((row * f.row_bytes + f.plain_at) / 2 + column),
                       row < n_keys && column < p.op.rope_dim);
        } else {
            coded::fill(to, Shape::QK, f, coded_values(), rows, n_keys);
        }
    }

    __device__ __forceinline__ void decode_keys(tile keys) const
    {
        coded::decode(keys, 0, coded_keys());
        if constexpr (!Shape::LATENT)
            coded::decode(keys, Shape::QK, coded_values());
    }

    /* Phase 1: each warp scores 16 keys over its slice of the depth. */
    __device__ __forceinline__ void score(tile keys)
    {
        int key_step = warp() % KEY_STEPS, slice = warp() / KEY_STEPS;
        uint32_t address = keys.right(key_step * MMA_SIDE);
        float scores[BANDS][2][4] = {};
        unrolled<DEPTH_STEPS>([&](int step) {
            uint32_t k[4];
            load_tiles(k, tile::step(address, 0, step * Shape::SLICES + slice));
            unrolled<BANDS>([&](int band) { mma_wide(scores[band], q[band][step], k); });
        });
        unrolled<BANDS, 4>([&](int band, int i) {
            int side = i / 2, half = i % 2;
            float *row = exchange.scores[slice][band * MMA_SIDE + half * 8 + lane_row()];
            *reinterpret_cast<float2 *>(row + key_step * MMA_SIDE + side * 8 + lane_column()) = {
                scores[band][side][2 * half], scores[band][side][2 * half + 1]};
        });
    }

    /* Phase 2: ROW_THREADS threads turn each row's scores into weights. */
    __device__ __forceinline__ void weigh(int band, int first_key)
    {
        int row = band * MMA_SIDE + threadIdx.x / ROW_THREADS, first = threadIdx.x % ROW_THREADS * 2;
        float scale = p.op.scale * LOG2_E, top = -INFINITY;
        float2 scores[THREAD_PAIRS];
        unrolled<THREAD_PAIRS>([&](int i) {
            int key = first + i * 2 * ROW_THREADS;
            float2 sum = {0, 0};
            unrolled<Shape::SLICES>([&](int slice) {
                float2 part = *reinterpret_cast<const float2 *>(&exchange.scores[slice][row][key]);
                sum = slice == 0 ? part : float2{sum.x + part.x, sum.y + part.y};
            });
            scores[i] = {first_key + key <= position[band] ? sum.x : -INFINITY,
                         first_key + key < position[band] ? sum.y : -INFINITY};
            top = fmaxf(top, fmaxf(scores[i].x, scores[i].y));
        });
        float peak = fmaxf(stats[band].x, __fmul_rn(warp_max<ROW_THREADS>(top), scale));
        float rescale = power_of_two(stats[band].x - peak), mass = __fmul_rn(stats[band].y, rescale);
        unrolled<THREAD_PAIRS>([&](int i) {
            float low = key_weight(scores[i].x, scale, peak), high = key_weight(scores[i].y, scale, peak);
            mass += low + high;
            *reinterpret_cast<uint32_t *>(&exchange.weights[row][first + i * 2 * ROW_THREADS]) =
                pack_bf16(low, high);
        });
        stats[band] = {peak, mass};
        if (first == 0)
            exchange.factors[row].rescale = rescale;
    }

    /* Phase 3: each warp adds up its own columns of the values. */
    __device__ __forceinline__ void accumulate(tile keys)
    {
        unrolled<BANDS, 4>([&](int band, int i) {
            float rescale = exchange.factors[band * MMA_SIDE + i / 2 * 8 + lane_row()].rescale;
            unrolled<2 * VALUE_STEPS>(
                [&](int j) { sums[band][j][i] = __fmul_rn(sums[band][j][i], rescale); });
        });
        uint32_t address = keys.left(0);
        int first_step = (Shape::LATENT ? 0 : Shape::QK / MMA_SIDE) + warp() * VALUE_STEPS;
        unrolled<KEY_STEPS>([&](int key_step) {
            uint32_t weights[BANDS][4], v[4];
            unrolled<BANDS>([&](int band) {
                const bf16 *row = exchange.weights[band * MMA_SIDE + threadIdx.x % 16];
                load_tiles(weights[band],
                           shared_address(row + key_step * MMA_SIDE + threadIdx.x % WARP / 16 * 8));
            });
            unrolled<VALUE_STEPS>([&](int step) {
                load_tiles_transposed(v, tile::step(address, key_step, first_step + step));
                unrolled<BANDS>([&](int band) { mma_wide(&sums[band][2 * step], weights[band], v); });
            });
        });
    }

    /* At a split's end, after phase 2. */
    __device__ __forceinline__ void fold_split_stats(int band)
    {
        fold_step fold = fold_stats(total_stats[band], {stats[band].x, warp_sum<ROW_THREADS>(stats[band].y)});
        stats[band] = {NO_PEAK, 0};
        if (threadIdx.x % ROW_THREADS == 0) {
            auto &factors = exchange.factors[band * MMA_SIDE + threadIdx.x / ROW_THREADS];
            factors.fold = fold;
            factors.inverse = inverse_mass(total_stats[band].y);
        }
    }

    /* At a split's end, after phase 3. */
    __device__ __forceinline__ void fold_split_sums()
    {
        unrolled<BANDS, 4>([&](int band, int i) {
            fold_step fold = exchange.factors[band * MMA_SIDE + i / 2 * 8 + lane_row()].fold;
            unrolled<2 * VALUE_STEPS>([&](int j) {
                total_sums[band][j][i] = fold(total_sums[band][j][i], sums[band][j][i]);
                sums[band][j][i] = 0;
            });
        });
    }

    __device__ __forceinline__ void clear_total()
    {
        unrolled<BANDS>([&](int band) {
            total_stats[band] = {NO_PEAK, 0};
            unrolled<2 * VALUE_STEPS, 4>([&](int j, int i) { total_sums[band][j][i] = 0; });
        });
    }

    /* Writes the total as a part to be merged, or as the output if it is the group's only part. */
    __device__ __forceinline__ void write_total(int part, bool is_only) const
    {
        unrolled<BANDS, 2>([&](int band, int half) {
            int row = band * MMA_SIDE + half * 8 + lane_row();
            if (token_of(row) < 0)
                return;
            size_t first = item_of(row, part) * p.op.v_dim;
            float inverse = exchange.factors[row].inverse;
            unrolled<2 * VALUE_STEPS>([&](int j) {
                int column = warp() * VALUE_STEPS * MMA_SIDE + j * 8 + lane_column();
                float2 pair = {total_sums[band][j][2 * half], total_sums[band][j][2 * half + 1]};
                if (column < p.op.v_dim && is_only)
                    *reinterpret_cast<uint32_t *>(p.op.out + first + column) =
                        output_pair(pair.x, pair.y, inverse);
                else if (column < p.op.v_dim)
                    *reinterpret_cast<float2 *>(p.part_sums + first + column) = pair;
            });
        });
        unrolled<BANDS>([&](int band) {
            int row = band * MMA_SIDE + threadIdx.x / ROW_THREADS;
            if (!is_only && threadIdx.x % ROW_THREADS == 0 && token_of(row) >= 0)
                p.part_stats[item_of(row, part)] = total_stats[band];
        });
    }
};

DEVICE void await_oldest_stage(int n_stages)
{
    static_assert(MAX_STAGES == 4);
    if (n_stages == 2)
        copy_wait<1>();
    else if (n_stages == 3)
        copy_wait<2>();
    else
        copy_wait<3>();
}

/* The grid is (group, KV head, tile of rows) by portions. */
template <typename Shape, int BANDS>
static __global__ void __launch_bounds__(Shape::THREADS, Shape::blocks(BANDS))
    decode_kernel(const __grid_constant__ decode_params p)
{
    extern __shared__ __align__(128) char decode_memory[];
    int group_blocks = p.op.n_heads / p.heads_per_kv * p.n_row_tiles;
    int group = blockIdx.x / group_blocks, within = blockIdx.x % group_blocks;
    decode_block<Shape, BANDS> block = {
        p,
        *reinterpret_cast<decode_exchange<Shape, BANDS> *>(decode_memory + p.n_stages * Shape::STAGE_BYTES),
        group, within / p.n_row_tiles, within % p.n_row_tiles * BANDS * MMA_SIDE};

    await_inputs();
    const int32_t *pages = p.op.kv.pages + p.op.kv.tables[group * p.op.group_rows];
    portion work = plan_portion(p, group, within == 0);
    if (work.first_split >= work.end_split)
        return;

    /* Page numbers are fetched a tile ahead. */
    int key = split_start(p.first_level, work.first_split), end_key = portion_end_key(p, work);
    int next_key = key, next_page = key < work.length ? pages[key / PAGE_TOKENS] : 0;
    auto stage_tile = [&](int stage) {
        return shared_tile<Shape::WIDTH>{decode_memory + stage * Shape::STAGE_BYTES};
    };
    auto load_next = [&](int stage) {
        if (next_key < end_key) {
            int stride = Shape::FP8 ? p.op.kv.fp8.row_bytes / 2 : p.op.kv.row_width;
            const bf16 *rows = page_rows(p.op.kv, stride, next_page, next_key);
            if constexpr (Shape::FP8)
                block.load_coded_keys(stage_tile(stage), rows, work.length - next_key);
            else
                block.load_keys(stage_tile(stage), rows, work.length - next_key);
            next_key += Shape::KEYS;
            next_page = next_key < end_key ? pages[next_key / PAGE_TOKENS] : 0;
        }
        copy_commit();
    };
    block.load_queries();
#pragma unroll 1
    for (int stage = 0; stage < p.n_stages; stage++)
        load_next(stage);
    block.clear_total();
    unrolled<BANDS>([&](int band) { block.stats[band] = {NO_PEAK, 0}; });

    for (int split = work.first_split, stage = 0; split < work.end_split; split++) {
        for (int split_end = min(split_start(p.first_level, split + 1), end_key); key < split_end;
             key += Shape::KEYS) {
            await_oldest_stage(p.n_stages);
            if constexpr (Shape::FP8)
                block.decode_keys(stage_tile(stage));
            __syncthreads();
            block.score(stage_tile(stage));
            __syncthreads();
            unrolled<BANDS>([&](int band) { block.weigh(band, key); });
            if (key + Shape::KEYS >= split_end)
                unrolled<BANDS>([&](int band) { block.fold_split_stats(band); });
            __syncthreads();
            block.accumulate(stage_tile(stage));
            __syncthreads();
            load_next(stage);
            stage = stage + 1 == p.n_stages ? 0 : stage + 1;
        }
        block.fold_split_sums();
        if (split + 1 >= work.n_folded) {
            block.write_total(split + 1 - work.n_folded, work.n_folded == work.n_splits);
            block.clear_total();
        }
    }
}

constexpr int MERGE_THREADS = 128, MERGE_BATCH = 16;

/* Each thread folds two columns of one head of one row, with a batch of loads in flight. */
static __global__ void __launch_bounds__(MERGE_THREADS, 4)
    merge_kernel(const __grid_constant__ decode_params p)
{
    int n_items = p.op.n_rows * p.op.n_heads, item_pairs = p.op.v_dim / 2;
    int pair = blockIdx.x * MERGE_THREADS + threadIdx.x, item = pair / item_pairs;
    int group = item / (p.op.n_heads * p.op.group_rows);
    await_inputs();
    int n_parts = item < n_items ? p.n_parts[group] : 1;
    if (n_parts == 1)
        return;
    float2 total_stats = {NO_PEAK, 0}, total = {0, 0};
    for (int first = 0; first < n_parts; first += MERGE_BATCH) {
        float2 stats[MERGE_BATCH], sums[MERGE_BATCH];
        unrolled<MERGE_BATCH>([&](int i) {
            size_t part_item = (size_t)min(first + i, n_parts - 1) * n_items;
            stats[i] = p.part_stats[part_item + item];
            sums[i] = reinterpret_cast<const float2 *>(p.part_sums)[part_item * item_pairs + pair];
        });
        unrolled<MERGE_BATCH>([&](int i) {
            fold_step fold = fold_stats(total_stats, first + i < n_parts ? stats[i] : float2{NO_PEAK, 0});
            total = {fold(total.x, sums[i].x), fold(total.y, sums[i].y)};
        });
    }
    reinterpret_cast<uint32_t *>(p.op.out)[pair] = output_pair(total.x, total.y, inverse_mass(total_stats.y));
}

void cuda_decode_merge(cuda_attention *a, const decode_params &p)
{
    if (decode_grid(p).y > 1)
        launch(merge_kernel, CEIL_DIV(p.op.n_rows * p.op.n_heads * (p.op.v_dim / 2), MERGE_THREADS),
               MERGE_THREADS, 0, a->stream, p);
}

template <typename Shape, int BANDS>
static void launch_bands(cuda_attention *a, const attention_op *op, int n_kv_heads)
{
    constexpr int EXCHANGE_BYTES = sizeof(decode_exchange<Shape, BANDS>), DRIVER_BYTES = 1024;
    constexpr int FIXED_BYTES = EXCHANGE_BYTES + DRIVER_BYTES;
    int resident =
        MIN(Shape::blocks(BANDS), a->processor_shared_bytes / (2 * Shape::STAGE_BYTES + FIXED_BYTES));
    CHECK(resident > 0);

    decode_params p = plan_decode(a, op, n_kv_heads, BANDS * MMA_SIDE, resident, LOG2_NARROWEST_SPLIT);
    p.n_stages = MIN(MAX_STAGES, (a->processor_shared_bytes / resident - FIXED_BYTES) / Shape::STAGE_BYTES);
    launch(decode_kernel<Shape, BANDS>, decode_grid(p), Shape::THREADS,
           p.n_stages * Shape::STAGE_BYTES + EXCHANGE_BYTES, a->stream, p);
    cuda_decode_merge(a, p);
}

/* A row meets the same instructions in either band, so the number of bands may follow `group_rows`. */
template <typename Shape> static void launch_decode(cuda_attention *a, const attention_op *op, int n_kv_heads)
{
    if (op->n_rows == 0)
        return;
    if (kv_is_fp8(&op->kv) && !Shape::FP8)
        return launch_decode<typename Shape::in_fp8>(a, op, n_kv_heads);
    if (op->group_rows * op->n_heads / n_kv_heads <= MMA_SIDE)
        launch_bands<Shape, 1>(a, op, n_kv_heads);
    else
        launch_bands<Shape, 2>(a, op, n_kv_heads);
}

void cuda_gqa_decode(cuda_attention *attention, const attention_op *op)
{
    if (op->qk_dim <= 64)
        launch_decode<decode_shape<64, 64, 64, 1, 4>>(attention, op, op->n_kv_heads);
    else if (op->qk_dim <= 128)
        launch_decode<decode_shape<128, 128, 64, 1, 3>>(attention, op, op->n_kv_heads);
    else
        launch_decode<decode_shape<256, 256, 32, 2, 2>>(attention, op, op->n_kv_heads);
}

void cuda_mla_decode(cuda_attention *attention, const attention_op *op)
{
    /* Hopper's kernel pads to 64 heads and the widest latent. The choice changes bits, so only the model's
     * sizes may make it. */
    if (device_has_warp_groups() && op->n_heads > MMA_SIDE && op->v_dim > MAX_LATENT_RANK / 2 &&
        op->n_rows > 0)
        cuda_latent_decode(attention, op);
    else
        launch_decode<decode_shape<MAX_LATENT_RANK + MAX_LATENT_ROPE, MAX_LATENT_RANK, 32, 4, 1>>(attention,
                                                                                                  op, 1);
}

cudaError_t cuda_decode_reserve(cuda_attention *a, const backend_limits *limits)
{
    a->max_decode_rows = limits->max_decode_rows;
    a->part_width = limits->latent_rank > 0 ? limits->latent_rank : limits->v_dim;
    size_t item_bytes = a->part_width * sizeof(float);
    size_t one_part = (size_t)limits->max_decode_rows * limits->n_heads;
    size_t most = one_part * splits_before({}, limits->max_context);
    a->part_capacity = MAX(one_part, MIN(most, MAX_PART_BYTES / item_bytes));
    cudaError_t status = cudaMalloc(&a->part_sums, a->part_capacity * item_bytes);
    if (status == cudaSuccess)
        status = cudaMalloc(&a->part_stats, a->part_capacity * sizeof(float2));
    if (status == cudaSuccess)
        status = cudaMalloc(&a->n_parts, limits->max_decode_rows * sizeof(int));
    return status;
}
