/* Prefill attention. A block takes a tile of one chunk's (token, head) rows, and walks over the pages.
 *
 * MLA works in rounds: a product expands as many latent rows as fit in scratch memory, and a kernel attends
 * to them. A row whose keys go on in the next round leaves its softmax state, unrounded, in `carry`.
 * GQA's FP8 rows are widened into the same memory, once for all the tiles that read them. */
#include <algorithm>
#include <type_traits>

#include "backend/cuda/attention/fp8.cuh"
#include "backend/cuda/attention/pipeline.cuh"
#include "backend/cuda/attention/prefill.cuh"
#include "backend/cuda/attention/warps.cuh"
#include "backend/cuda/product/product.h"

constexpr int WARPS = THREADS / WARP;

constexpr int EXPAND_SIDE = 2 * PAGE_TOKENS, MAX_LATENT_SLOTS = 16384;
constexpr size_t MAX_EXPANDED_BYTES = 128 << 20, SPAN_STATE_BYTES = 64 << 20;
constexpr int CARRY_HEADS = 16; /* that fit in `carry` at the most rows; more take several passes */

/* Brings a round's latents together, in BF16. A warp takes a slot, and one without a key becomes zeros. */
static __global__ void __launch_bounds__(THREADS)
    gather_latents_kernel(const __grid_constant__ prefill_params p, bf16 *latents)
{
    const paged_kv &kv = p.op.kv;
    int slot = blockIdx.x * WARPS + threadIdx.x / WARP, rank = kv.row_width - p.op.rope_dim;
    const segment &s = find_segment<&segment::first_slot>(p, slot);
    int key = s.first_key + slot - s.first_slot;

    await_inputs();
    auto *row = key < s.end_key ? reinterpret_cast<const char *>(page_rows(
                                      kv, p.cache_stride, kv.pages[s.chunk.table + key / PAGE_TOKENS], key))
                                : nullptr;
    for (int column = threadIdx.x % WARP * 8; column < rank; column += WARP * 8) {
        uint4 items = {};
        if (row && kv_is_fp8(&kv)) {
            uint2 codes = *reinterpret_cast<const uint2 *>(row + fp8_row_code_at(&kv.fp8, column));
            uint32_t scale =
                reinterpret_cast<const uint32_t *>(row + kv.fp8.scales_at)[column / kv.fp8.group_width];
            items = decode_eight(codes.x, codes.y, scale_pair(scale));
        } else if (row) {
            items = reinterpret_cast<const uint4 *>(row)[column / 8];
        }
        *reinterpret_cast<uint4 *>(latents + (size_t)slot * rank + column) = items;
    }
}

/* expanded = latents · the weights of the launch's heads. */
static void expand_latents(cuda_attention *a, const prefill_params &p, int n_slots)
{
    matrix weights = *p.op.expand;
    weights.data = static_cast<bf16 *>(weights.data) +
                   (size_t)p.first_kv_head * (p.nope_dim + p.op.v_dim) * weights.n_in;
    weights.n_out = p.expanded_width;
    matmul_op op = {&weights, a->latents, p.expanded, false, n_slots, weights.n_in, weights.n_out};
    launch(gather_latents_kernel, n_slots / WARPS, THREADS, 0, a->stream, p, a->latents);
    cuda_product(&op, nullptr, nullptr, a->stream);
}

constexpr int WIDEN_ROWS = 8;

/* expanded = the launch's heads of FP8 rows, exactly. The grid is runs of slots by tiles of columns. */
static __global__ void __launch_bounds__(THREADS) widen_kernel(const __grid_constant__ prefill_params p)
{
    const paged_kv &kv = p.op.kv;
    int slot = blockIdx.x * WIDEN_ROWS, column = (blockIdx.y * THREADS + threadIdx.x) * 8;
    const segment &s = find_segment<&segment::first_slot>(p, slot);
    int key = s.first_key + slot - s.first_slot, n_keys = s.end_key - key, head = column / p.op.qk_dim;
    int group = p.first_kv_head + head + (head < p.n_kv_heads ? 0 : p.op.n_kv_heads - p.n_kv_heads);

    await_inputs();
    if (n_keys <= 0 || column >= p.expanded_width)
        return;
    auto *rows = reinterpret_cast<const char *>(
        page_rows(kv, kv_row_bytes(&kv) / 2, kv.pages[s.chunk.table + key / PAGE_TOKENS], key));
    uint2 codes[WIDEN_ROWS];
    uint32_t scales[WIDEN_ROWS];
    unrolled<WIDEN_ROWS>([&](int i) {
        const char *row = rows + min(i, n_keys - 1) * kv_row_bytes(&kv);
        codes[i] = *reinterpret_cast<const uint2 *>(row + group * kv.fp8.group_bytes + column % p.op.qk_dim);
        scales[i] = reinterpret_cast<const uint32_t *>(row + kv.fp8.scales_at)[group];
    });
    unrolled<WIDEN_ROWS>([&](int i) {
        *reinterpret_cast<uint4 *>(p.expanded + (size_t)(slot + i) * p.expanded_width + column) =
            decode_eight(codes[i].x, codes[i].y, scale_pair(scales[i]));
    });
}

/* Sizes are padded up to a shape's. */
template <int QK_, int V_, bool LATENT_, bool BY_GROUPS = false, bool HAS_SPANS_ = false>
struct prefill_shape {
    using by_groups = prefill_shape<QK_, V_, LATENT_, true>;
    using by_spans = prefill_shape<QK_, V_, LATENT_, true, !LATENT_>; /* which costs registers */
    static constexpr bool LATENT = LATENT_, PAGED = true, HAS_SPANS = HAS_SPANS_;
    static constexpr bool WIDE = V_ > 256; /* which leaves shared memory for few keys */
    static constexpr int COLUMN_PASSES = WIDE && !BY_GROUPS ? 2 : 1;
    static constexpr int QK = QK_, V = V_ / COLUMN_PASSES;
    static constexpr int BANDS = V > 128 ? 1 : 2; /* of 16 rows, in a single warp */
    static constexpr int ROWS = BY_GROUPS ? PIPELINE_ROWS / (WIDE ? 2 : 1) : WARPS * BANDS * MMA_SIDE;
    static constexpr int KEYS = (BY_GROUPS && (V <= 128 || WIDE) ? 2 : 1) * (WIDE ? MMA_SIDE : PAGE_TOKENS);
    static_assert(EXPAND_SIDE % KEYS == 0, "rounds must not move the tiles");
};

template <typename Shape> struct warps_memory {
    bf16 queries[Shape::ROWS * Shape::QK], keys[Shape::KEYS * Shape::QK], values[Shape::KEYS * Shape::V];
};

template <typename Shape>
DEVICE void attend_by_warps(const prefill_job<Shape> &job, warps_memory<Shape> &shared)
{
    shared_tile<Shape::QK> queries = {(char *)shared.queries}, keys = {(char *)shared.keys};
    shared_tile<Shape::V> values = {(char *)shared.values};
    warp_softmax<Shape::BANDS, Shape::V, Shape::KEYS> softmax = {};
    auto each_row = [&](auto visit) {
        unrolled<Shape::BANDS, 2>(
            [&](int band, int half) { visit(band, half, softmax.sums.row_of(band, half)); });
    };
    auto carry = [&](auto stores) {
        each_row([&](int band, int half, int row) {
            job.template carry<stores.value>(
                row, softmax.peak[band][half], softmax.mass[band][half],
                [&](int piece) { return &softmax.sums.items[band][piece][2 * half]; });
        });
    };
    auto await_tile = [&] {
        copy_commit();
        copy_wait<0>();
        __syncthreads();
    };

    job.load_queries(queries);
    job.load_keys(keys, job.first_key);
    each_row([&](int band, int half, int) { softmax.peak[band][half] = NO_PEAK; });
    if (job.resumes())
        carry(std::false_type());
    int last_common_key = job.last_key(0);
    for (int key = job.first_key; key < job.end_key; key += Shape::KEYS) {
        await_tile();
        job.load_values(values, key);
        warp_product<Shape::BANDS, Shape::KEYS> scores = {};
        scores.add(queries, keys);
        await_tile();
        if (key + Shape::KEYS < job.end_key)
            job.load_keys(keys, key + Shape::KEYS);
        if (key < window_start(job.window(), job.end_key - 1))
            each_row([&](int band, int half, int row) {
                hide_passed_keys(scores.items[band], half,
                                 window_start(job.window(), job.last_key(row)) - key);
            });
        if (key + Shape::KEYS - 1 > last_common_key)
            each_row([&](int band, int half, int row) {
                hide_keys(scores.items[band], half, job.last_key(row) - key);
            });
        softmax.raise_peaks(scores, job.scale());
        softmax.accumulate(scores, job.scale(), values);
    }
    if (job.pauses())
        return carry(std::true_type());
    float inverse[Shape::BANDS][2];
    each_row([&](int band, int half, int row) {
        inverse[band][half] = inverse_mass(warp_sum<4>(softmax.mass[band][half]) +
                                           job.sink_mass(row, softmax.peak[band][half]));
    });
    softmax.sums.write(inverse, queries, [&](int row, auto &lines) { job.store(row, lines); });
}

/* A block for each job. */
template <typename Shape>
static __global__ void __launch_bounds__(THREADS, 2) prefill_kernel(const __grid_constant__ prefill_params p)
{
    if constexpr (!HAS_WARP_GROUPS) {
        extern __shared__ __align__(1024) char prefill_memory[];
        prefill_job<Shape> job(p, blockIdx.x);
        await_inputs();
        if (job.first_key < job.end_key)
            attend_by_warps(job, *reinterpret_cast<warps_memory<Shape> *>(prefill_memory));
    }
}

template <typename Shape> static void launch_jobs(cuda_attention *a, prefill_params &p)
{
    using by_groups = typename Shape::by_groups;
    using by_spans = typename Shape::by_spans;
    int n_jobs = p.n_tiles * p.n_kv_heads;
    CHECK((int64_t)n_jobs * p.n_kv_heads <= INT32_MAX && (!p.has_spans || n_jobs <= LAP_STEP));
    CHECK((int64_t)(p.op.n_rows + PIPELINE_ROWS) * p.heads_per_kv * p.heads_per_kv <= INT32_MAX);
    p.by_heads = quick_divisor::of(p.heads_per_kv);
    p.by_kv_heads = quick_divisor::of(p.n_kv_heads);
    if (p.has_spans)
        launch_pipeline<by_spans, prefill_job<by_spans>>(p, n_jobs, a->stream);
    else if (device_has_warp_groups())
        launch_pipeline<by_groups, prefill_job<by_groups>>(p, n_jobs, a->stream);
    else
        launch(prefill_kernel<Shape>, dim3(n_jobs, Shape::COLUMN_PASSES), THREADS,
               sizeof(warps_memory<Shape>), a->stream, p);
}

static int slots_for(int n_keys)
{
    return ROUND_UP(n_keys, EXPAND_SIDE);
}

static int count_tiles(const prefill_params &p, const segment &s, int tile_rows)
{
    return CEIL_DIV(s.chunk.n_rows * p.heads_per_kv, tile_rows);
}

static size_t span_slot_bytes(int head_dim)
{
    int columns = head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : 256; /* of a warp group */
    return ATTENDING_THREADS * (1 + columns / 8) * sizeof(float4);
}

/* Spreading keeps all processors busy where tiles are few or unequal. Tiles too many for the slots, or which
 * fill their last wave, do so by themselves. */
static void plan_spans(const cuda_attention *a, prefill_params &p, int tile_rows)
{
    int64_t n_slots = 0, n_jobs = 0;
    for (segment *s = p.segments; s < p.segments + p.n_segments; s++) {
        int n_tiles = count_tiles(p, *s, tile_rows), n_spans = CEIL_DIV(s->end_key, SPAN_KEYS);
        p.first_spread[s - p.segments] = (uint16_t)n_slots;
        n_slots += n_spans > 1 ? n_tiles * p.n_kv_heads : 0;
        n_jobs += (int64_t)n_tiles * p.n_kv_heads * n_spans;
    }
    p.spans = {a->span_states, a->n_spans_folded};
    p.has_spans = n_slots > 0;
    bool is_even = p.n_segments == 1 && 10 * n_slots > 9 * ROUND_UP(n_slots, a->n_processors);
    p.spreads = p.has_spans && !is_even && n_slots * span_slot_bytes(p.op.v_dim) <= SPAN_STATE_BYTES &&
                n_jobs <= LAP_STEP;
}

/* Runs the segments that have gathered in `p`, longest first, and forgets them. */
template <typename Shape> static void launch_round(cuda_attention *a, prefill_params &p)
{
    std::sort(p.segments, p.segments + p.n_segments, [](const segment &x, const segment &y) {
        return x.end_key - x.first_key > y.end_key - y.first_key;
    });
    int tile_rows = device_has_warp_groups() ? Shape::by_groups::ROWS : Shape::ROWS, n_slots = 0;
    if (a->span_states && !p.op.window)
        plan_spans(a, p, tile_rows);
    p.n_tiles = 0;
    for (segment *s = p.segments; s < p.segments + p.n_segments; s++) {
        s->first_tile = p.n_tiles;
        s->first_slot = n_slots;
        p.n_tiles += count_tiles(p, *s, tile_rows) * (p.spreads ? CEIL_DIV(s->end_key, SPAN_KEYS) : 1);
        n_slots += slots_for(s->end_key - s->first_key);
    }
    if (Shape::LATENT)
        expand_latents(a, p, n_slots);
    else if (p.expanded)
        launch(widen_kernel, dim3(n_slots / WIDEN_ROWS, CEIL_DIV(p.expanded_width, THREADS * 8)), THREADS, 0,
               a->stream, p);
    launch_jobs<Shape>(a, p);
    p.n_segments = 0;
}

/* The copy engine takes heads that fill their shape, in whole panels. */
template <typename Shape> static void describe_sources(prefill_params &p)
{
    const attention_op &op = p.op;
    bool is_widened = !Shape::LATENT && p.expanded;
    p.cache_stride = is_widened ? p.expanded_width : kv_row_bytes(&op.kv) / sizeof(bf16);
    p.rope_at = p.cache_stride - op.kv.gap_bytes / sizeof(bf16) - op.rope_dim;
    p.has_maps = device_has_warp_groups() && op.qk_dim == Shape::QK && op.v_dim == Shape::V &&
                 (!Shape::LATENT || op.rope_dim == LINE_ITEMS);
    if (!p.has_maps)
        return;
    void *rows = p.expanded ? p.expanded : op.kv.cache;
    int stride = p.expanded ? p.expanded_width : p.cache_stride;
    p.key_map = describe_rows(rows, stride, 8, (Shape::LATENT ? p.nope_dim : Shape::QK) / LINE_ITEMS);
    p.value_map = describe_rows(rows, stride, 8, Shape::V / LINE_ITEMS);
    if (Shape::LATENT)
        p.rope_map = describe_rows(static_cast<bf16 *>(op.kv.cache) + p.rope_at, p.cache_stride, 8, 1);
}

static int first_key_of(const attention_op &op, const prompt_chunk &chunk)
{
    return window_start(op.window, chunk.first_position) / PAGE_TOKENS * PAGE_TOKENS;
}

/* Packs the chunks' keys into rounds of at most `max_slots`, which is a multiple of EXPAND_SIDE. Only MLA
 * cuts a chunk's keys between rounds. */
template <typename Shape> static void launch_rounds(cuda_attention *a, prefill_params &p, int64_t max_slots)
{
    CHECK(p.op.scale > 0 && max_slots > 0);
    describe_sources<typename Shape::by_groups>(p);
    int64_t room = max_slots;
    for (int i = 0; i < p.op.n_chunks; i++) {
        const prompt_chunk &chunk = p.op.host_chunks[i];
        int length = chunk.n_rows > 0 ? chunk.first_position + chunk.n_rows : 0;
        int first_key = first_key_of(p.op, chunk);
        if (!Shape::LATENT && length - first_key > room) {
            launch_round<Shape>(a, p);
            room = max_slots;
        }
        for (int key = first_key; key < length;) {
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

/* Where scratch memory holds only `max_heads`, the heads take as few passes as can be, of even size. */
static int heads_in_pass(int n_heads, int first_head, int max_heads)
{
    return MIN(CEIL_DIV(n_heads, CEIL_DIV(n_heads, max_heads)), n_heads - first_head);
}

static int64_t slots_with_heads(size_t capacity, int n_heads)
{
    return capacity / n_heads / EXPAND_SIDE * EXPAND_SIDE;
}

template <int WIDTH> static void launch_gqa(cuda_attention *a, const attention_op *op)
{
    prefill_params p = {};
    p.op = *op;
    p.heads_per_kv = op->n_heads / op->n_kv_heads;
    p.n_kv_heads = op->n_kv_heads;
    using shape = prefill_shape<WIDTH, WIDTH, false>;
    constexpr int64_t UNBOUNDED = int64_t{EXPAND_SIDE} << 40;
    if (!kv_is_fp8(&op->kv))
        return launch_rounds<shape>(a, p, UNBOUNDED);

    int longest = 1;
    for (const prompt_chunk *chunk = op->host_chunks; chunk < op->host_chunks + op->n_chunks; chunk++)
        longest = MAX(longest, chunk->first_position + chunk->n_rows - first_key_of(*op, *chunk));
    size_t capacity = a->expanded_capacity * a->expanded_head_width / (2 * op->qk_dim);
    int max_heads = (int)MIN(capacity / slots_for(longest), (size_t)op->n_kv_heads);
    CHECK(max_heads > 0 && 2 * op->qk_dim <= a->expanded_head_width);
    p.expanded = a->expanded;
    for (; p.first_kv_head < op->n_kv_heads; p.first_kv_head += p.n_kv_heads) {
        p.n_kv_heads = heads_in_pass(op->n_kv_heads, p.first_kv_head, max_heads);
        p.expanded_width = 2 * p.n_kv_heads * op->qk_dim;
        launch_rounds<shape>(a, p, slots_with_heads(capacity, p.n_kv_heads));
    }
}

void cuda_gqa_prefill(cuda_attention *attention, const attention_op *op)
{
    if (op->qk_dim <= 64)
        launch_gqa<64>(attention, op);
    else if (op->qk_dim <= 128)
        launch_gqa<128>(attention, op);
    else if (op->qk_dim <= 256)
        launch_gqa<256>(attention, op);
    else
        launch_gqa<512>(attention, op);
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
    for (; p.first_kv_head < op->n_heads; p.first_kv_head += p.n_kv_heads) {
        p.n_kv_heads = heads_in_pass(op->n_heads, p.first_kv_head, max_heads);
        p.expanded_width = p.n_kv_heads * head_width;
        int64_t max_slots =
            MIN(slots_with_heads(attention->expanded_capacity, p.n_kv_heads), MAX_LATENT_SLOTS);
        if (op->qk_dim <= 192 && op->v_dim <= 128)
            launch_rounds<prefill_shape<192, 128, true>>(attention, p, max_slots);
        else
            launch_rounds<prefill_shape<256, 256, true>>(attention, p, max_slots);
    }
}

/* At least one head of the longest context fits. */
static cudaError_t reserve_widened(cuda_attention *a, const backend_limits *limits)
{
    a->expanded_head_width = 2 * MAX(limits->qk_dim, limits->sliding.head_dim);
    size_t head_bytes = a->expanded_head_width * sizeof(bf16);
    size_t n_slots = slots_for(limits->max_context + limits->max_rows);
    a->expanded_capacity = MAX(n_slots, MIN(n_slots * MAX(limits->n_kv_heads, limits->sliding.n_kv_heads),
                                            MAX_EXPANDED_BYTES / head_bytes));
    return cudaMalloc(&a->expanded, a->expanded_capacity * head_bytes);
}

static cudaError_t reserve_grouped(cuda_attention *a, const backend_limits *limits)
{
    if (device_has_warp_groups() && limits->max_context + limits->max_rows > SPAN_KEYS) {
        size_t n_slots = SPAN_STATE_BYTES / span_slot_bytes(WIDTH_ALIGN);
        a->span_states = static_cast<float4 *>(cuda_alloc(SPAN_STATE_BYTES));
        a->n_spans_folded = static_cast<int *>(cuda_alloc(n_slots * ATTENDING_WARPS * sizeof(int)));
        if (!a->span_states || !a->n_spans_folded)
            return cudaErrorMemoryAllocation;
    }
    return limits->fp8_kv ? reserve_widened(a, limits) : cudaSuccess;
}

cudaError_t cuda_prefill_reserve(cuda_attention *a, const backend_limits *limits)
{
    if (limits->latent_rank == 0)
        return reserve_grouped(a, limits);
    a->expanded_head_width = limits->qk_dim - limits->rope_dim + limits->v_dim;
    size_t head_bytes = a->expanded_head_width * sizeof(bf16), n_heads = limits->n_heads;
    size_t n_slots = MIN((size_t)slots_for(limits->max_context + limits->max_rows),
                         MAX_EXPANDED_BYTES / head_bytes / n_heads);
    a->expanded_capacity = MAX(n_slots, EXPAND_SIDE) * n_heads;
    a->carry_capacity = limits->max_rows * MIN(n_heads, CARRY_HEADS);
    cudaError_t status = cudaMalloc(&a->expanded, a->expanded_capacity * head_bytes);
    if (status == cudaSuccess)
        status = cudaMalloc(&a->latents, sizeof(bf16) * MAX_LATENT_SLOTS * limits->latent_rank);
    if (status == cudaSuccess)
        status = cudaMalloc(&a->carry, a->carry_capacity * (CARRY_STATS + limits->v_dim) * sizeof(float));
    return status;
}
