/* The pipeline of Hopper's products (warp specialisation). A block stays on its processor. Its first warp
 * group fills a ring of stages, with TMA but for scales and gathered rows, and runs on into the next tile
 * while the other groups finish this one.
 *
 * Shared memory is the stages, each [panels of weights | panels of inputs]; then their scales, each
 * [weights' | inputs']; then whatever the kernel adds. */
#pragma once

#include "backend/cuda/product/instructions.cuh"
#include "backend/cuda/product/job.cuh"
#include "backend/cuda/runtime/coding.cuh"
#include "backend/cuda/runtime/tensor_copy.cuh"

constexpr int MAX_STAGES = 12, WHOLE_SHARED_BYTES = 227 * 1024;

/* Tiles of rows that go through the weights together, so that both stay in the second-level cache. */
constexpr int BAND_TILES = 16;

/* With OWN_INPUTS, those that multiply fetch the inputs by themselves. With WIDENS, one more warp group
 * follows them. */
template <dtype TYPE_, dtype INPUT_, int ROWS_, int PANELS_, int GROUPS_, bool OWN_INPUTS_ = false,
          bool WIDENS_ = false>
struct stage_shape {
    static constexpr dtype TYPE = TYPE_, INPUT = INPUT_;
    static constexpr int ROWS = ROWS_, PANELS = PANELS_, GROUPS = GROUPS_,
                         THREADS = (1 + GROUPS + WIDENS_) * GROUP_THREADS;
    static constexpr bool OWN_INPUTS = OWN_INPUTS_, WIDENS = WIDENS_, CODED = INPUT != DTYPE_BF16;
    static constexpr bool DEQUANTIZES = dequantizes(TYPE, INPUT), MAY_SPLIT = DEQUANTIZES && GROUPS < 3;
    static constexpr int MOST_CHANNELS = GROUPS == 2 ? WIDE_CHANNELS : GROUPS * 64;
    static constexpr int LOADERS = OWN_INPUTS ? GROUP_THREADS - WARP : GROUP_THREADS;
    static constexpr int INPUT_PANELS = PANELS * columns_in_line(TYPE) / columns_in_line(INPUT);
    static constexpr int INPUT_BYTES = OWN_INPUTS ? 0 : INPUT_PANELS * ROWS * LINE_BYTES;
    static constexpr int UNIT_STRIDE = PANELS * unit_bytes(TYPE); /* unless weights are dequantised */
};

struct stage_plan {
    int channels, n_across, n_row_tiles, n_tiles, n_panels, n_input_panels, n_steps, n_stages;
    int panel_bytes, stage_bytes, scales_at, scale_bytes,
        input_scales_at; /* the last within a stage's scales */
    int barriers_at, extra_at;
    int part_steps, cluster; /* A cluster of over one block has one tile, and each block one part of it. */
    bool claims;             /* Blocks take tiles in the order in which they come free, and not in turn. */
};

struct staged_product {
    CUtensorMap weights, inputs;
    product p;
    stage_plan plan;
};

struct stage_barriers {
    arrival filled[MAX_STAGES], freed[MAX_STAGES], has_claimed;
    product_tile claimed;
};

/* One thread's place in the ring. */
struct stage_ring {
    const stage_plan &plan;
    char *memory;
    int index = 0, round = 0;

    __device__ stage_barriers &barriers() const
    {
        return *reinterpret_cast<stage_barriers *>(memory + plan.barriers_at);
    }

    __device__ char *stage() const
    {
        return memory + index * plan.stage_bytes;
    }

    __device__ char *scales() const
    {
        return memory + plan.scales_at + index * plan.scale_bytes;
    }

    __device__ void advance()
    {
        if (++index == plan.n_stages)
            index = 0, round++;
    }

    /* Gathered rows come by another way than the one that tensor cores read by. */
    __device__ void await_stage(bool gathered) const
    {
        barriers().filled[index].await(round);
        if (gathered)
            publish_to_groups();
    }

    __device__ void free(int which) const
    {
        __syncwarp();
        if (threadIdx.x % WARP == 0)
            barriers().freed[which].arrive();
    }

    /* Unless `which` is negative. A branch among unfinished products of registers would serialise them. */
    __device__ void free_without_branch(int which) const
    {
        asm volatile(
            "{.reg .pred does; setp.ge.s32 does, %1, 0; @does mbarrier.arrive.shared::cta.b64 _, [%0];}" ::
                "r"(shared_address(barriers().freed + which)),
            "r"(threadIdx.x % WARP ? -1 : which)
            : "memory");
    }
};

DEVICE product_tile find_tile(const staged_product &job, int index, int tile_rows)
{
    const stage_plan &plan = job.plan;
    if (index >= plan.n_tiles)
        return {};
    if (is_grouped(job.p))
        return {find_rows(job.p, index / plan.n_across, 0, tile_rows), index % plan.n_across, plan.channels};
    int in_head = plan.n_row_tiles * plan.n_across, head = index / in_head,
        in_band = BAND_TILES * plan.n_across;
    int first = index % in_head / in_band * BAND_TILES, height = min(BAND_TILES, plan.n_row_tiles - first);
    index = index % in_head % in_band;
    return {find_rows(job.p, first + index % height, head, tile_rows), index / height, plan.channels};
}

/* A tile has more steps than there are stages, so all have read one claim before the loaders make the next.
 */
DEVICE product_tile claim_tile(const staged_product &job, stage_barriers &barriers, int round)
{
    if (threadIdx.x == 0) {
        barriers.claimed = find_tile(job, gridDim.x + atomicAdd(job.p.groups.n_claimed, 1), WIDE_ROWS);
        barriers.has_claimed.arrive();
    }
    __syncwarp();
    barriers.has_claimed.await(round);
    return barriers.claimed;
}

template <typename S, typename Visit>
DEVICE void each_tile(const staged_product &job, const stage_ring &ring, Visit visit)
{
    bool claims = S::ROWS == WIDE_ROWS && job.plan.claims;
    int index = S::MAY_SPLIT ? blockIdx.x / job.plan.cluster : blockIdx.x;
    product_tile next = find_tile(job, index, S::ROWS);
    for (index = claims ? 0 : index; agreed(next.rows.n_rows) > 0;) {
        product_tile tile = next;
        if (!claims)
            next = find_tile(job, index += gridDim.x, S::ROWS);
        visit(tile);
        if (claims)
            next = claim_tile(job, ring.barriers(), index++);
    }
}

/* The steps that this block takes of each tile. */
struct step_range {
    int first, end;
};

template <typename S> DEVICE step_range own_steps(const stage_plan &plan)
{
    if (!S::MAY_SPLIT || plan.cluster == 1)
        return {0, plan.n_steps};
    int first = blockIdx.x % plan.cluster * plan.part_steps;
    return {first, min(first + plan.part_steps, plan.n_steps)};
}

#define COPY_BOX "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"

DEVICE void copy_box(arrival &filled, void *to, const CUtensorMap &map, int line, int part, int panel,
                     bool once = false)
{
    if (once)
        asm volatile(COPY_BOX
                     ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(to)),
                     "l"(&map), "r"(0), "r"(line), "r"(part), "r"(panel), "r"(shared_address(&filled)),
                     "l"(cache_policy<true>())
                     : "memory");
    else
        asm volatile(COPY_BOX " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(to)), "l"(&map),
                     "r"(0), "r"(line), "r"(part), "r"(panel), "r"(shared_address(&filled))
                     : "memory");
}

/* One loader's pieces of listed rows. It has one warp's speed, so a copy is kept to one instruction. */
template <typename S> struct row_gatherer {
    static constexpr int PASS = GROUP_THREADS / 8, PASSES = CEIL_DIV(S::ROWS, PASS);
    const uint4 *column;      /* this loader's piece of the first row */
    uint32_t rows_at[PASSES]; /* in pieces */
    uint32_t place = kept(piece_offset(threadIdx.x / 8, threadIdx.x % 8));
    int n_rows_on, n_panels_left; /* The rows count from this loader's first. */

    __device__ row_gatherer(const staged_product &job, const row_tile &rows)
        : n_rows_on(kept(rows.n_rows - threadIdx.x / 8)), n_panels_left(job.plan.n_input_panels)
    {
        const product &p = job.p;
        column = (S::CODED ? (const uint4 *)p.op.coded_in.codes : (const uint4 *)p.op.in) + threadIdx.x % 8;
        int row_pieces = (S::CODED ? p.op.coded_in.stride : p.op.in_stride * (int)sizeof(bf16)) / 16;
        if (!p.groups.in_rows)
            return;
        int listed[PASSES];
        unrolled<PASSES>([&](int i) {
            listed[i] =
                __ldcg(&p.groups.in_rows[rows.first + min((int)threadIdx.x / 8 + i * PASS, rows.n_rows - 1)]);
        });
        unrolled<PASSES>([&](int i) { rows_at[i] = kept(input_of(p, listed[i]) * row_pieces); });
    }

    __device__ void copy_next(uint32_t to)
    {
        unrolled<PASSES>([&](int i) {
            const uint4 *from;
            asm("mad.wide.u32 %0, %1, 16, %2;" : "=l"(from) : "r"(rows_at[i]), "l"(column));
            if (i * PASS < n_rows_on)
                unrolled<S::INPUT_PANELS>([&](int panel) {
                    copy_async(to + place + (panel * S::ROWS + i * PASS) * LINE_BYTES, from + panel * 8,
                               panel == 0 || panel < n_panels_left);
                });
        });
        column += S::INPUT_PANELS * 8;
        n_panels_left -= S::INPUT_PANELS;
    }
};

template <typename S> DEVICE void load_stages(const staged_product &job, stage_ring ring)
{
    const product &p = job.p;
    const stage_plan &plan = job.plan;
    int thread = threadIdx.x, weight_bytes = S::PANELS * plan.panel_bytes;
    bool has_waited = S::OWN_INPUTS || p.groups.just_listed, gathered = p.groups.in_rows != nullptr;
    step_range steps = own_steps<S>(plan);
    each_tile<S>(job, ring, [&](const product_tile &tile) {
        unit_loader<S::TYPE, S::INPUT, S::PANELS, S::MOST_CHANNELS> units(p, tile, thread);
        int first_line = weight_row(p, tile, 0) / rows_in_line(S::TYPE), n_early = 0;
        auto copy_weights = [&](const stage_ring &to, int step) {
            if (thread == S::LOADERS - WARP) { /* in a warp that has least else to copy */
                arrival &filled = to.barriers().filled[to.index];
                filled.expect(weight_bytes + (gathered ? 0 : S::INPUT_BYTES));
                copy_box(filled, to.stage(), job.weights, first_line, 0, step * S::PANELS, p.reads_once);
            }
            units.copy(shared_address(to.scales()), thread, step);
        };
        if (!has_waited) { /* Weights are settled, so they start to arrive while the input is being made. */
            for (; n_early < min(plan.n_stages, steps.end - steps.first); n_early++)
                copy_weights({plan, ring.memory, n_early}, steps.first + n_early);
            await_inputs();
            has_waited = true;
        }
        row_gatherer<S> rows(job, tile.rows);
        input_scale_loader<S::PANELS, S::ROWS> scales(p, tile.rows, thread);
        for (int step = steps.first; step < steps.end; step++, ring.advance()) {
            arrival &filled = ring.barriers().filled[ring.index];
            if (step >= steps.first + n_early) {
                ring.barriers().freed[ring.index].await(ring.round - 1);
                copy_weights(ring, step);
            }
            if constexpr (!S::OWN_INPUTS) {
                if (gathered)
                    rows.copy_next(shared_address(ring.stage()) + weight_bytes);
                else if (thread == S::LOADERS - 2 * WARP)
                    copy_box(filled, ring.stage() + weight_bytes, job.inputs, input_of(p, tile.rows.first),
                             head_of(p, tile.rows), step * S::INPUT_PANELS);
                if constexpr (S::CODED)
                    scales.copy_next(shared_address(ring.scales()) + plan.input_scales_at, thread);
            }
            filled.arrive_after_copies();
        }
    });
    if (!has_waited)
        await_inputs();
    copy_commit();
    copy_wait<0>();
}

/* The whole of a kernel, but for `multiply(ring)` and any `widen(ring)`. */
template <typename S, typename Multiply, typename Widen = int>
DEVICE void run_stages(const staged_product &job, Multiply multiply, [[maybe_unused]] Widen widen = {})
{
    extern __shared__ __align__(1024) char staged_memory[];
    /* The compiler would otherwise find its address again at each use, from a slow special register. */
    stage_ring ring = {job.plan,
                       static_cast<char *>(__cvta_shared_to_generic(agreed(shared_address(staged_memory))))};
    if (S::OWN_INPUTS && job.p.starts_next)
        let_next_start();
    if (threadIdx.x < job.plan.n_stages) {
        ring.barriers().filled[threadIdx.x].open(S::LOADERS + 1); /* One also arrives for the copy engine. */
        ring.barriers().freed[threadIdx.x].open(S::GROUPS * GROUP_THREADS / WARP);
        publish_to_groups();
    } else if (threadIdx.x == WARP) {
        ring.barriers().has_claimed.open();
        asm volatile("prefetch.tensormap [%0];" ::"l"(&job.weights));
        if (!S::OWN_INPUTS)
            asm volatile("prefetch.tensormap [%0];" ::"l"(&job.inputs));
    }
    __syncthreads();
    if (job.p.groups.just_listed && !job.p.overlaps)
        await_inputs();
    int warp = warp_index();
    if (warp < GROUP_THREADS / WARP) {
        if constexpr (S::GROUPS == 2)
            use_registers<S::TYPE != DTYPE_BF16 ? 56 : 72>();
        else if constexpr (S::DEQUANTIZES && S::ROWS == 64)
            use_registers<56, 4>();
        if (warp < S::LOADERS / WARP)
            load_stages<S>(job, ring);
        else
            await_inputs(); /* for the block, so that the next kernel can start while this one overlaps */
    } else if (!S::WIDENS || warp < (1 + S::GROUPS) * GROUP_THREADS / WARP) {
        if constexpr (S::GROUPS == 2)
            use_registers<S::WIDENS ? 208 : S::TYPE != DTYPE_BF16 ? 224 : 216>();
        else if constexpr (S::DEQUANTIZES && S::ROWS == 64) /* A processor has four groups in all. */
            use_registers<S::GROUPS == 1 ? 200 : 152, 4>();
        multiply(ring);
    } else if constexpr (S::WIDENS) {
        use_registers<40>();
        widen(ring);
    }
}

/* [panel, part, line] of 128 bytes, copied `box` at a time. What lies outside becomes zeros. */
struct line_array {
    const void *first;
    size_t n_lines, n_parts, n_panels, line_stride, part_stride;
};

static inline CUtensorMap describe_box(const line_array &a, int n_lines, int n_parts, int n_panels)
{
    cuuint64_t sizes[] = {LINE_BYTES, a.n_lines, a.n_parts, a.n_panels};
    cuuint64_t strides[] = {a.line_stride, a.n_parts > 1 ? a.part_stride : a.line_stride, LINE_BYTES};
    cuuint32_t box[] = {LINE_BYTES, (cuuint32_t)n_lines, (cuuint32_t)n_parts, (cuuint32_t)n_panels};
    return describe_tensor(CU_TENSOR_MAP_DATA_TYPE_UINT8, 4, const_cast<void *>(a.first), sizes, strides, box,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

/* For a warp group. Where tiles are few, each takes less than the instruction could, so that all processors
 * load. */
static inline int spread_channels(const product &p, int tile_rows)
{
    int channels = 64;
    while (channels > 16 &&
           count_tiles(p, tile_rows, channels / 2) <= cuda_attribute(cudaDevAttrMultiProcessorCount))
        channels /= 2;
    return channels;
}

/* Of a block with one warp group that multiplies. */
static inline int shared_bytes_for(int n_tiles)
{
    return n_tiles <= cuda_attribute(cudaDevAttrMultiProcessorCount) ? ALONE_SHARED_BYTES
                                                                     : SHARING_SHARED_BYTES;
}

/* As many stages as fit in `shared_bytes`, beside `extra_bytes` of the kernel's own. */
template <typename S>
static stage_plan plan_stages(const product &p, int channels, int shared_bytes, int extra_bytes)
{
    stage_plan plan = {};
    plan.channels = channels;
    plan.n_across = CEIL_DIV(p.weights.n_out, channels);
    plan.n_row_tiles = count_row_tiles(p, S::ROWS);
    plan.n_tiles = count_tiles(p, S::ROWS, channels);
    plan.n_panels = CEIL_DIV(p.weights.n_in, columns_in_line(S::TYPE));
    plan.n_input_panels = CEIL_DIV(p.weights.n_in, columns_in_line(S::INPUT));
    plan.part_steps = blocks_in_part(p) / S::PANELS;
    plan.cluster = 1;
    plan.n_steps = CEIL_DIV(plan.n_panels, S::PANELS);
    /* Experts' tiles take unequal times. Blocks that took them in turn would drift apart, and no longer find
     * each other's weights and rows in the L2 cache. */
    plan.claims = p.groups.tiles && plan.n_steps > MAX_STAGES;
    plan.panel_bytes = channels / rows_in_line(S::TYPE) * LINE_BYTES;
    plan.stage_bytes = S::PANELS * plan.panel_bytes + S::INPUT_BYTES;
    plan.input_scales_at =
        (S::OWN_INPUTS ? channels : MAX(channels, 64)) / GROUP_ROWS * S::PANELS * p.layout.bytes_of_unit;
    plan.scale_bytes =
        plan.input_scales_at + (S::CODED ? S::INPUT_BYTES / LINE_BYTES * (int)sizeof(float) : 0);
    plan.extra_at = (shared_bytes - extra_bytes) / LINE_BYTES * LINE_BYTES;
    plan.barriers_at = plan.extra_at - (int)sizeof(stage_barriers);
    plan.n_stages = MIN(plan.barriers_at / (plan.stage_bytes + plan.scale_bytes), MAX_STAGES);
    plan.scales_at = plan.n_stages * plan.stage_bytes;
    return plan;
}

template <typename S> static staged_product describe_stages(const product &p, const stage_plan &plan)
{
    const matrix &m = p.weights;
    size_t n_panels = plan.n_panels, row_bytes = n_panels * LINE_BYTES, n_halves = 1 + halving(p);
    size_t lines = m.n_out / rows_in_line(S::TYPE), half_lines = halving(p) ? lines / 2 : 0;
    staged_product job = {{}, {}, p, plan};
    job.weights = describe_box(
        {m.data, m.count * lines - half_lines, n_halves, n_panels, row_bytes, half_lines * row_bytes},
        plan.panel_bytes / LINE_BYTES / (int)n_halves, (int)n_halves, S::PANELS);
    if (S::OWN_INPUTS)
        return job;
    size_t n_rows = p.op.n_rows, n_heads = count_heads(p);
    line_array coded = {p.op.coded_in.codes,          n_rows,   n_heads, n_panels,
                        (size_t)p.op.coded_in.stride, row_bytes};
    line_array plain = {p.op.in,
                        n_rows,
                        n_heads,
                        (size_t)plan.n_input_panels,
                        p.op.in_stride * sizeof(bf16),
                        p.op.in_step * sizeof(bf16)};
    job.inputs = describe_box(S::CODED ? coded : plain, S::ROWS, 1, S::INPUT_PANELS);
    return job;
}
