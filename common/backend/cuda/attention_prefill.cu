/* Prefill attention. A block takes a tile of one chunk's (token, head) rows, and walks over the pages.
 *
 * MLA works in rounds: one kernel expands as many latent rows as fit in scratch memory, and the next attends
 * to them. A row whose keys go on in the next round leaves its softmax state, unrounded, in `carry`. */
#include <algorithm>

#include "backend/cuda/attention_fp8.cuh"

constexpr int THREADS = 128, WARPS = THREADS / WARP;
constexpr int MAX_SEGMENTS = 96; /* They travel as kernel parameters, which have 4 KB. */

/* A row's peak moves only when a score passes it by this much, so sums are seldom rescaled. */
constexpr float PEAK_SLACK = 8;

constexpr int EXPAND_SIDE = 2 * PAGE_TOKENS, EXPAND_DEPTH = 64, EXPAND_STAGES = 3;
constexpr int EXPAND_STAGE_BYTES = 2 * EXPAND_SIDE * EXPAND_DEPTH * sizeof(bf16);
constexpr size_t MAX_EXPANDED_BYTES = 128 << 20;
constexpr int CARRY_HEADS = 16; /* that fit in `carry` at the most rows; more take several passes */
constexpr int CARRY_STATS = 8;  /* a (peak, mass) for each of a row's four lanes */

/* A chunk, and those of its keys that one launch covers. */
struct segment {
    prompt_chunk chunk;
    int first_key, end_key;
    int first_tile; /* among the launch's tiles of rows */
    int first_slot; /* among the rows of `expanded` */
};

struct prefill_params {
    attention_op op;
    int heads_per_kv, first_kv_head, n_kv_heads; /* Under MLA, each head counts as a KV head. */
    int nope_dim, expanded_width;
    int cache_stride; /* a cache row's size in BF16 items; in either type, MLA's rotary channels end it */
    const bf16 *expand_weights; /* [expanded_width, rank] */
    bf16 *expanded;             /* [slots, n_kv_heads, nope | v] */
    float *carry;               /* [n_rows, n_kv_heads, stats | v] */
    int n_segments;
    segment segments[MAX_SEGMENTS];
};

/* The last segment whose field START is at most `index`. */
template <int segment::*START> DEVICE const segment &find_segment(const prefill_params &p, int index)
{
    int low = 0;
    for (int high = p.n_segments; high - low > 1;) {
        int middle = (low + high) / 2;
        if (p.segments[middle].*START <= index)
            low = middle;
        else
            high = middle;
    }
    return p.segments[low];
}

/* A warp's BANDS × 16 rows of a product, COLUMNS wide. */
template <int BANDS, int COLUMNS> struct warp_product {
    float items[BANDS][COLUMNS / 8][4];

    DEVICE int first_row()
    {
        return threadIdx.x / WARP * BANDS * MMA_SIDE;
    }

    DEVICE int row_of(int band, int half)
    {
        return first_row() + band * MMA_SIDE + half * 8 + lane_row();
    }

    /* Adds left · rightᵀ. */
    template <int DEPTH>
    __device__ __forceinline__ void add(shared_tile<DEPTH> left, shared_tile<DEPTH> right)
    {
        uint32_t left_address = left.left(first_row()), right_address = right.right(0);
        unrolled<DEPTH / MMA_SIDE>([&](int step) {
            uint32_t a[BANDS][4], b[4];
            unrolled<BANDS>([&](int band) { load_tiles(a[band], left.step(left_address, band, step)); });
            unrolled<COLUMNS / MMA_SIDE>([&](int j) {
                load_tiles(b, right.step(right_address, j, step));
                unrolled<BANDS>([&](int band) { mma_wide(&items[band][2 * j], a[band], b); });
            });
        });
    }

    /* Multiplies each row by its factor and writes it to `target(row)`, unless that is null. The rows pass
     * through the warp's own rows of `staging`, so that they leave in whole lines. */
    template <int WIDTH, typename Target>
    __device__ __forceinline__ void write(const float (&factors)[BANDS][2], shared_tile<WIDTH> staging,
                                          int width, Target target) const
    {
        __syncwarp();
        unrolled<BANDS, 2>([&](int band, int half) {
            unrolled<COLUMNS / 8>([&](int j) {
                *reinterpret_cast<uint32_t *>(staging.at(row_of(band, half), j * 8 + lane_column())) =
                    output_pair(items[band][j][2 * half], items[band][j][2 * half + 1], factors[band][half]);
            });
        });
        __syncwarp();
        unrolled<BANDS * MMA_SIDE / 4>([&](int i) {
            int row = first_row() + 4 * i + threadIdx.x % WARP / 8;
            bf16 *to = target(row);
            unrolled<COLUMNS / 64>([&](int j) {
                int column = j * 64 + threadIdx.x % 8 * 8;
                if (to && column < width)
                    *reinterpret_cast<uint4 *>(to + column) =
                        *reinterpret_cast<uint4 *>(staging.at(row, column));
            });
        });
    }
};

/* expanded = latent rows · weightsᵀ. The grid is tiles of columns by tiles of slots. */
template <bool FP8>
static __global__ void __launch_bounds__(THREADS, 2) expand_kernel(const __grid_constant__ prefill_params p)
{
    using coded = coded_part<PAGE_TOKENS, EXPAND_DEPTH, THREADS>;
    extern __shared__ __align__(128) char prefill_memory[];
    const paged_kv &kv = p.op.kv;
    int slot = blockIdx.y * EXPAND_SIDE, first_column = blockIdx.x * EXPAND_SIDE;
    const segment &s = find_segment<&segment::first_slot>(p, slot);
    int key = s.first_key + slot - s.first_slot, n_keys = s.end_key - key;
    int rank = kv.row_width - p.op.rope_dim, n_columns = p.expanded_width - first_column;

    await_inputs();
    const int32_t *pages = kv.pages + s.chunk.table + key / PAGE_TOKENS;
    const bf16 *first_page = page_rows(kv, p.cache_stride, pages[0], 0),
               *second_page = page_rows(kv, p.cache_stride, pages[n_keys > PAGE_TOKENS], 0);
    const bf16 *weights = p.expand_weights + (size_t)first_column * rank;
    auto operand = [&](int step, int side) {
        return shared_tile<EXPAND_DEPTH>{prefill_memory + step % EXPAND_STAGES * EXPAND_STAGE_BYTES +
                                         side * EXPAND_STAGE_BYTES / 2};
    };
    auto page_tile = [&](int step, int page) {
        return shared_tile<EXPAND_DEPTH>{operand(step, 0).at(page * PAGE_TOKENS, 0)};
    };
    auto load = [&](int step) {
        int depth = step * EXPAND_DEPTH;
        if (depth < rank) {
            if (FP8)
                unrolled<2>([&](int page) {
                    coded::fill(page_tile(step, page), 0, kv.fp8, coded_columns::latent(kv.fp8, depth),
                                page ? second_page : first_page, n_keys - page * PAGE_TOKENS);
                });
            else
                operand(step, 0).template fill<EXPAND_SIDE, THREADS>([&](int row, int column) {
                    const bf16 *page = row < PAGE_TOKENS ? first_page : second_page;
                    return tile_source{page + row % PAGE_TOKENS * p.cache_stride + depth + column,
                                       row < n_keys && depth + column < rank};
                });
            operand(step, 1).template fill_columns<EXPAND_SIDE, THREADS>([&](int column) {
                return column_source{weights + depth + column, rank, depth + column < rank ? n_columns : 0};
            });
        }
        copy_commit();
    };
    unrolled<EXPAND_STAGES - 1>(load);
    warp_product<EXPAND_SIDE / WARPS / MMA_SIDE, EXPAND_SIDE> product = {};
    for (int step = 0; step * EXPAND_DEPTH < rank; step++) {
        copy_wait<EXPAND_STAGES - 2>();
        if (FP8)
            unrolled<2>([&](int page) {
                coded::decode(page_tile(step, page), 0, coded_columns::latent(kv.fp8, step * EXPAND_DEPTH));
            });
        __syncthreads();
        load(step + EXPAND_STAGES - 1);
        product.add(operand(step, 0), operand(step, 1));
    }
    __syncthreads();
    product.write({{1, 1}, {1, 1}}, shared_tile<EXPAND_SIDE>{prefill_memory}, n_columns, [&](int row) {
        return row < n_keys ? p.expanded + (size_t)(slot + row) * p.expanded_width + first_column : nullptr;
    });
}

/* Sizes are padded up to a shape's. Each warp has BANDS × 16 rows. Only GQA meets FP8 here. */
template <int QK_, int V_, int BANDS_, bool LATENT_, bool FP8_ = false> struct prefill_shape {
    static constexpr int QK = QK_, V = V_, BANDS = BANDS_, ROWS = WARPS * BANDS * MMA_SIDE;
    static constexpr bool LATENT = LATENT_, FP8 = FP8_;
    static constexpr int KEYS_AT = ROWS * QK * sizeof(bf16),
                         VALUES_AT = KEYS_AT + PAGE_TOKENS * QK * sizeof(bf16);
    static constexpr int SHARED_BYTES = VALUES_AT + PAGE_TOKENS * V * sizeof(bf16);
};

/* The running softmax of a warp's rows. */
template <int BANDS, int V> struct warp_softmax {
    using scores_type = warp_product<BANDS, PAGE_TOKENS>;
    warp_product<BANDS, V> sums;
    float peak[BANDS][2], mass[BANDS][2]; /* The mass is that of this lane's keys alone. */

    /* A row whose peak stays is multiplied by exactly 1, so it cannot tell whether its neighbours' moved. */
    __device__ __forceinline__ void raise_peaks(const scores_type &scores, float scale)
    {
        float top[BANDS][2] = {};
        bool any_passes = false;
        unrolled<BANDS, 2>([&](int band, int half) {
            float best = -INFINITY;
            unrolled<PAGE_TOKENS / 8, 2>(
                [&](int j, int i) { best = fmaxf(best, scores.items[band][j][2 * half + i]); });
            top[band][half] = __fmul_rn(best, scale);
            any_passes |= top[band][half] > peak[band][half] + PEAK_SLACK;
        });
        if (!__any_sync(ALL_LANES, any_passes))
            return;
        unrolled<BANDS, 2>([&](int band, int half) {
            float old = peak[band][half], best = warp_max<4>(top[band][half]);
            peak[band][half] = best > old + PEAK_SLACK ? best : old;
            float rescale = power_of_two(old - peak[band][half]);
            mass[band][half] = __fmul_rn(mass[band][half], rescale);
            unrolled<V / 8, 2>([&](int j, int i) { sums.items[band][j][2 * half + i] *= rescale; });
        });
    }

    __device__ __forceinline__ void accumulate(const scores_type &scores, float scale, shared_tile<V> values)
    {
        uint32_t address = values.left(0);
        unrolled<PAGE_TOKENS / MMA_SIDE>([&](int step) {
            uint32_t weights[BANDS][4], v[4];
            unrolled<BANDS, 4>([&](int band, int i) {
                int half = i % 2;
                const float *pair = &scores.items[band][2 * step + i / 2][2 * half];
                float low = key_weight(pair[0], scale, peak[band][half]);
                float high = key_weight(pair[1], scale, peak[band][half]);
                mass[band][half] += low + high;
                weights[band][i] = pack_bf16(low, high);
            });
            unrolled<V / MMA_SIDE>([&](int j) {
                load_tiles_transposed(v, values.step(address, step, j));
                unrolled<BANDS>([&](int band) { mma_wide(&sums.items[band][2 * j], weights[band], v); });
            });
        });
    }

    /* Calls `move(in memory, in register)` for all the state of each row that `place(row)` has room for. */
    template <typename Place, typename Move>
    __device__ __forceinline__ void carry(int width, Place place, Move move)
    {
        unrolled<BANDS, 2>([&](int band, int half) {
            float *state = place(sums.row_of(band, half));
            if (!state)
                return;
            auto *pairs = reinterpret_cast<float2 *>(state + lane_column());
            move(pairs[0], peak[band][half], mass[band][half]);
            unrolled<V / 8>([&](int j) {
                if (j * 8 < width)
                    move(pairs[(CARRY_STATS + j * 8) / 2], sums.items[band][j][2 * half],
                         sums.items[band][j][2 * half + 1]);
            });
        });
    }
};

/* Where one block's rows, keys and values are. */
template <typename Shape> struct prefill_block {
    using coded = coded_part<PAGE_TOKENS, Shape::V, THREADS>;

    const prefill_params &p;
    const segment &s;
    int kv_index;  /* among the launch's KV heads */
    int first_row; /* among the chunk's (token, head) rows */

    __device__ int heads_per_kv() const
    {
        return Shape::LATENT ? 1 : p.heads_per_kv;
    }

    /* Within the chunk; it may lie past the end. */
    __device__ int token_of(int row) const
    {
        return (unsigned)(first_row + row) / heads_per_kv();
    }

    __device__ int head_of(int row) const
    {
        return (p.first_kv_head + kv_index) * heads_per_kv() + (unsigned)(first_row + row) % heads_per_kv();
    }

    __device__ bool has(int row) const
    {
        return token_of(row) < s.chunk.n_rows;
    }

    __device__ size_t batch_row(int row) const
    {
        return s.chunk.first_row + token_of(row);
    }

    __device__ const bf16 *expanded_rows(int key) const
    {
        return p.expanded + (size_t)(s.first_slot + key - s.first_key) * p.expanded_width +
               kv_index * (p.nope_dim + p.op.v_dim);
    }

    __device__ __forceinline__ void load_queries(shared_tile<Shape::QK> to) const
    {
        to.template fill<Shape::ROWS, THREADS>([&](int row, int column) {
            return tile_source{p.op.q + batch_row(row) * p.op.q_stride + head_of(row) * p.op.qk_dim + column,
                               has(row) && column < p.op.qk_dim};
        });
    }

    __device__ const bf16 *cached_rows(int page) const
    {
        return page_rows(p.op.kv, p.cache_stride, page, 0);
    }

    /* `head` counts the heads of K, then those of V. */
    template <int WIDTH>
    __device__ __forceinline__ void load_coded(shared_tile<WIDTH> to, int head, int page, int n_keys) const
    {
        coded::fill(to, 0, p.op.kv.fp8, coded_columns::head(p.op.kv.fp8, head), cached_rows(page), n_keys);
        copy_commit();
    }

    /* Waits until the whole block can read the tile that was loaded last. */
    template <int WIDTH> __device__ __forceinline__ void await_tile(shared_tile<WIDTH> tile, int head) const
    {
        copy_wait<0>();
        if constexpr (Shape::FP8)
            coded::decode(tile, 0, coded_columns::head(p.op.kv.fp8, head));
        __syncthreads();
    }

    __device__ __forceinline__ void load_keys(shared_tile<Shape::QK> to, int page, int key, int n_keys) const
    {
        if (Shape::FP8)
            return load_coded(to, kv_index, page, n_keys);
        const attention_op &op = p.op;
        const bf16 *cached =
            cached_rows(page) + (Shape::LATENT ? p.cache_stride - op.qk_dim : kv_index * op.qk_dim);
        const bf16 *expanded = expanded_rows(key);
        to.template fill_columns<PAGE_TOKENS, THREADS>([&](int column) {
            bool is_expanded = Shape::LATENT && column < p.nope_dim;
            return column_source{(is_expanded ? expanded : cached) + column,
                                 is_expanded ? p.expanded_width : p.cache_stride,
                                 column < op.qk_dim ? n_keys : 0};
        });
        copy_commit();
    }

    __device__ __forceinline__ void load_values(shared_tile<Shape::V> to, int page, int key, int n_keys) const
    {
        if (Shape::FP8)
            return load_coded(to, p.n_kv_heads + kv_index, page, n_keys);
        const attention_op &op = p.op;
        const bf16 *values = Shape::LATENT ? expanded_rows(key) + p.nope_dim
                                           : cached_rows(page) + (p.n_kv_heads + kv_index) * op.v_dim;
        int stride = Shape::LATENT ? p.expanded_width : p.cache_stride;
        to.template fill_columns<PAGE_TOKENS, THREADS>([&](int column) {
            return column_source{values + column, stride, column < op.v_dim ? n_keys : 0};
        });
        copy_commit();
    }

    __device__ __forceinline__ void mask(warp_product<Shape::BANDS, PAGE_TOKENS> &scores, int key) const
    {
        unrolled<Shape::BANDS, 2>([&](int band, int half) {
            int last = s.chunk.first_position + token_of(scores.row_of(band, half)) - key - lane_column();
            unrolled<PAGE_TOKENS / 8, 2>([&](int j, int i) {
                float &score = scores.items[band][j][2 * half + i];
                score = j * 8 + i <= last ? score : -INFINITY;
            });
        });
    }

    __device__ float *carry_of(int row) const
    {
        return has(row) ? p.carry + (batch_row(row) * p.n_kv_heads + kv_index) * (CARRY_STATS + p.op.v_dim)
                        : nullptr;
    }

    __device__ bf16 *output_of(int row) const
    {
        return has(row) ? p.op.out + (batch_row(row) * p.op.n_heads + head_of(row)) * p.op.v_dim : nullptr;
    }
};

/* The grid is (tile of rows, KV head). A segment's last tile has the most keys, so it comes first. */
template <typename Shape>
static __global__ void __launch_bounds__(THREADS, 2) prefill_kernel(const __grid_constant__ prefill_params p)
{
    extern __shared__ __align__(128) char prefill_memory[];
    shared_tile<Shape::QK> queries = {prefill_memory}, keys = {prefill_memory + Shape::KEYS_AT};
    shared_tile<Shape::V> values = {prefill_memory + Shape::VALUES_AT};
    int tile = blockIdx.x / p.n_kv_heads;
    const segment &s = find_segment<&segment::first_tile>(p, tile);
    int last_tile = s.first_tile + (s.chunk.n_rows * p.heads_per_kv - 1) / Shape::ROWS;
    prefill_block<Shape> block = {p, s, (int)(blockIdx.x % p.n_kv_heads), (last_tile - tile) * Shape::ROWS};
    int first_position = s.chunk.first_position + block.token_of(0);
    int length = s.chunk.first_position + min(block.token_of(Shape::ROWS - 1) + 1, s.chunk.n_rows);
    int key = s.first_key, end_key = min(length, s.end_key);
    float scale = p.op.scale * LOG2_E;

    await_inputs();
    if (key >= end_key) /* An earlier round finished these rows. */
        return;
    const int32_t *pages = p.op.kv.pages + s.chunk.table;
    int page = pages[key / PAGE_TOKENS];
    block.load_queries(queries);
    block.load_keys(keys, page, key, end_key - key);

    warp_softmax<Shape::BANDS, Shape::V> softmax = {};
    unrolled<Shape::BANDS, 2>([&](int band, int half) { softmax.peak[band][half] = NO_PEAK; });
    auto carry_of = [&](int row) { return block.carry_of(row); };
    if (Shape::LATENT && key > 0)
        softmax.carry(p.op.v_dim, carry_of, [](float2 &kept, float &x, float &y) { x = kept.x, y = kept.y; });

    for (; key < end_key; key += PAGE_TOKENS) {
        int next_key = key + PAGE_TOKENS;
        block.await_tile(keys, block.kv_index);
        block.load_values(values, page, key, end_key - key);
        page = pages[(unsigned)min(next_key, end_key - 1) / PAGE_TOKENS];
        warp_product<Shape::BANDS, PAGE_TOKENS> scores = {};
        scores.add(queries, keys);
        block.await_tile(values, p.n_kv_heads + block.kv_index);
        if (next_key < end_key)
            block.load_keys(keys, page, next_key, end_key - next_key);
        if (next_key - 1 > first_position)
            block.mask(scores, key);
        softmax.raise_peaks(scores, scale);
        softmax.accumulate(scores, scale, values);
    }

    if (Shape::LATENT && end_key < length) {
        softmax.carry(p.op.v_dim, carry_of, [](float2 &kept, float &x, float &y) { kept = {x, y}; });
        return;
    }
    float inverse[Shape::BANDS][2];
    unrolled<Shape::BANDS, 2>([&](int band, int half) {
        inverse[band][half] = inverse_mass(warp_sum<4>(softmax.mass[band][half]));
    });
    softmax.sums.write(inverse, queries, p.op.v_dim, [&](int row) { return block.output_of(row); });
}

static int slots_for(int n_keys)
{
    return ROUND_UP(n_keys, EXPAND_SIDE);
}

/* Runs the segments that have gathered in `p`, longest first, and forgets them. */
template <typename Shape> static void launch_round(cuda_attention *a, prefill_params &p)
{
    std::sort(p.segments, p.segments + p.n_segments, [](const segment &x, const segment &y) {
        return x.end_key - x.first_key > y.end_key - y.first_key;
    });
    int n_tiles = 0, n_slots = 0;
    for (segment *s = p.segments; s < p.segments + p.n_segments; s++) {
        s->first_tile = n_tiles;
        s->first_slot = n_slots;
        n_tiles += CEIL_DIV(s->chunk.n_rows * p.heads_per_kv, Shape::ROWS);
        n_slots += slots_for(s->end_key - s->first_key);
    }
    if (Shape::LATENT)
        launch(kv_is_fp8(&p.op.kv) ? expand_kernel<true> : expand_kernel<false>,
               dim3(CEIL_DIV(p.expanded_width, EXPAND_SIDE), n_slots / EXPAND_SIDE), THREADS,
               EXPAND_STAGES * EXPAND_STAGE_BYTES, a->stream, p);
    launch(prefill_kernel<Shape>, n_tiles * p.n_kv_heads, THREADS, Shape::SHARED_BYTES, a->stream, p);
    p.n_segments = 0;
}

/* Packs the chunks' keys into rounds of at most `max_slots`, which is a multiple of EXPAND_SIDE. */
template <typename Shape> static void launch_rounds(cuda_attention *a, prefill_params &p, int64_t max_slots)
{
    CHECK(p.op.scale > 0 && max_slots > 0);
    p.cache_stride = kv_row_bytes(&p.op.kv) / sizeof(bf16);
    int64_t room = max_slots;
    for (int i = 0; i < p.op.n_chunks; i++) {
        const prompt_chunk &chunk = p.op.host_chunks[i];
        int length = chunk.n_rows > 0 ? chunk.first_position + chunk.n_rows : 0;
        for (int key = 0; key < length;) {
            int n_keys = (int)MIN(length - key, room);
            p.segments[p.n_segments++] = {chunk, key, key + n_keys, 0, 0};
            key += n_keys;
            room -= slots_for(n_keys);
            if (room == 0 || p.n_segments == MAX_SEGMENTS) {
                launch_round<Shape>(a, p);
                room = max_slots;
            }
        }
    }
    launch_round<Shape>(a, p);
}

template <int WIDTH, int BANDS> static void launch_gqa(cuda_attention *a, const attention_op *op)
{
    prefill_params p = {};
    p.op = *op;
    p.heads_per_kv = op->n_heads / op->n_kv_heads;
    p.n_kv_heads = op->n_kv_heads;
    constexpr int64_t UNBOUNDED = int64_t{EXPAND_SIDE} << 40;
    if (kv_is_fp8(&op->kv))
        launch_rounds<prefill_shape<WIDTH, WIDTH, BANDS, false, true>>(a, p, UNBOUNDED);
    else
        launch_rounds<prefill_shape<WIDTH, WIDTH, BANDS, false>>(a, p, UNBOUNDED);
}

void cuda_gqa_prefill(cuda_attention *attention, const attention_op *op)
{
    if (op->qk_dim <= 64)
        launch_gqa<64, 2>(attention, op);
    else if (op->qk_dim <= 128)
        launch_gqa<128, 2>(attention, op);
    else
        launch_gqa<256, 1>(attention, op);
}

void cuda_mla_prefill(cuda_attention *attention, const attention_op *op)
{
    if (op->n_rows == 0)
        return;
    prefill_params p = {};
    p.op = *op;
    p.heads_per_kv = 1;
    p.nope_dim = op->qk_dim - op->rope_dim;
    p.expanded = attention->expanded;
    p.carry = attention->carry;
    int head_width = p.nope_dim + op->v_dim;
    CHECK(head_width <= attention->expanded_head_width && (size_t)op->n_rows <= attention->carry_capacity);

    int max_heads = (int)MIN(attention->carry_capacity / op->n_rows, (size_t)op->n_heads);
    int n_passes = CEIL_DIV(op->n_heads, max_heads);
    for (; p.first_kv_head < op->n_heads; p.first_kv_head += p.n_kv_heads) {
        p.n_kv_heads = MIN(CEIL_DIV(op->n_heads, n_passes), op->n_heads - p.first_kv_head);
        p.expanded_width = p.n_kv_heads * head_width;
        p.expand_weights = static_cast<const bf16 *>(op->expand->data) +
                           (size_t)p.first_kv_head * head_width * op->expand->n_in;
        int64_t max_slots = attention->expanded_capacity / p.n_kv_heads / EXPAND_SIDE * EXPAND_SIDE;
        if (op->qk_dim <= 192 && op->v_dim <= 128)
            launch_rounds<prefill_shape<192, 128, 2, true>>(attention, p, max_slots);
        else
            launch_rounds<prefill_shape<256, 256, 1, true>>(attention, p, max_slots);
    }
}

cudaError_t cuda_prefill_reserve(cuda_attention *a, const backend_limits *limits)
{
    if (limits->latent_rank == 0)
        return cudaSuccess;
    a->expanded_head_width = limits->qk_dim - limits->rope_dim + limits->v_dim;
    size_t head_bytes = a->expanded_head_width * sizeof(bf16), n_heads = limits->n_heads;
    size_t n_slots = MIN((size_t)slots_for(limits->max_context + limits->max_rows),
                         MAX_EXPANDED_BYTES / head_bytes / n_heads);
    a->expanded_capacity = MAX(n_slots, EXPAND_SIDE) * n_heads;
    a->carry_capacity = limits->max_rows * MIN(n_heads, CARRY_HEADS);
    cudaError_t status = cudaMalloc(&a->expanded, a->expanded_capacity * head_bytes);
    if (status == cudaSuccess)
        status = cudaMalloc(&a->carry, a->carry_capacity * (CARRY_STATS + limits->v_dim) * sizeof(float));
    return status;
}
