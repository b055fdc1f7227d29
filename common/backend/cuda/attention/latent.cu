/* Decode attention on Hopper where all heads share one wide row, as in MLA. A block takes 64
 * (token, head) rows, and walks its keys 64 at a time.
 *
 * One warp group scores a tile and turns the scores into weights, while two others add up the tile before,
 * each for half of the latent, and bring the tiles ahead. Their sums fill the registers, so a total that is
 * being folded waits in its part of the scratch memory. Where groups are ragged or share a prefix, blocks
 * take the pieces of a plan, whose rows may be of several replies. */
#include "backend/cuda/attention/latent_feeds.cuh"
#include "backend/cuda/attention/plan.cuh"

constexpr int ROWS = 64, LINE_STEPS = LINE_ITEMS / MMA_SIDE, LATENT_STEPS = LATENT_PANELS * LINE_STEPS;
constexpr int SCORER_REGISTERS = 184, ADDER_REGISTERS = 160;
constexpr int GRAINS_IN_SHARE = 4; /* A block is slow to start. */

/* The kinds of keys. Each is a kernel's parameter. */
struct whole_pages {
    using feed = page_feed;
    static constexpr bool SHARED = false;
    CUtensorMap rows;

    __device__ feed open(const decode_params &p, const key_range &range, feed::memory &shared) const
    {
        return {p, rows, range, shared};
    }
};

struct coded_pages {
    using feed = coded_feed;
    static constexpr bool SHARED = false;

    __device__ feed open(const decode_params &p, const key_range &range, feed::memory &shared) const
    {
        return {p, range, shared};
    }
};

/* The same for tiles that may hold several replies' rows, whose places cost registers. */
template <typename Keys> struct shared_keys : Keys {
    static constexpr bool SHARED = true;
};

struct split_factors {
    fold_step fold;
    float inverse;
};

/* Registers are short, so whatever the loops can do without waits here. */
template <typename Keys> struct latent_memory {
    char rotary_queries[ROWS * LINE_BYTES];
    typename Keys::feed::memory feed;
    arrival queries_read, weighed[Keys::feed::STAGES]; /* racecheck loses track of a bar.arrive */
    float rescales[Keys::feed::STAGES][ROWS];
    split_factors factors[2][ROWS]; /* of even and odd splits */
    float2 total_stats[ROWS];
    key_range range;
    int first_head, n_items;         /* of the block's (token, head) rows */
    int shifts[ROWS / MMA_SIDE + 1]; /* from those of each token to their places among the batch's */
    quick_divisor by_heads;
};

/* What all three warp groups know. A thread has two rows, eight apart. */
template <typename Keys> struct latent_block {
    static constexpr int STAGES = Keys::feed::STAGES;

    const decode_params &p;
    const Keys &keys;
    latent_memory<Keys> &shared;

    DEVICE int first_row()
    {
        return thread_now() % GROUP_THREADS / WARP * MMA_SIDE;
    }

    DEVICE int row_of(int half)
    {
        return first_row() + half * 8 + thread_now() % WARP / 4;
    }

    /* -1 past the group's end. */
    __device__ int item_of(int row) const
    {
        int token = Keys::SHARED ? shared.by_heads.quotient(shared.first_head + row) : 0;
        return row < shared.n_items ? row + shared.shifts[token] : -1;
    }

    __device__ size_t part_item(int split, int item) const
    {
        return (size_t)max(split + 1 - shared.range.work.n_folded, 0) * p.op.n_rows * p.op.n_heads + item;
    }

    __device__ char *tile(unsigned index) const
    {
        return shared.feed.tiles[index % STAGES];
    }

    /* Counted from the block's first. */
    __device__ int end_tile(int split) const
    {
        return CEIL_DIV(
            min(split_start(p.first_level, split + 1), shared.range.end_key) - shared.range.first_key, KEYS);
    }

    /* This thread's place in the first piece of one of its rows. */
    DEVICE uint32_t own_pairs(char *panel, int half)
    {
        return shared_address(panel) + piece_offset(row_of(half), 0) + thread_now() % 4 * 4;
    }

    DEVICE void store_pair(uint32_t pairs, int piece, uint32_t pair)
    {
        asm volatile("st.shared.b32 [%0], %1;" ::"r"((pairs ^ piece % 8 * 16) + piece / 8 * PANEL_BYTES),
                     "r"(pair)
                     : "memory");
    }
};

template <typename Keys> struct scorer {
    const latent_block<Keys> &b;
    uint32_t q[LATENT_STEPS][4];
    int last_key[2]; /* counted from the block's first */
    float2 stats[2]; /* The mass in `stats` is that of this thread's keys alone. */

    /* Each warp's own 16 rows, through the last stage, so that they come in whole lines. */
    __device__ __forceinline__ void copy_queries(key_tile staging) const
    {
        const attention_op &op = b.p.op;
        int lane = thread_now() % WARP, row = b.first_row() + lane % MMA_SIDE, item = b.item_of(row);
        int64_t token = max(item, 0) / op.n_heads, head = max(item, 0) % op.n_heads;
        auto *own = item < 0
                        ? nullptr
                        : reinterpret_cast<const char *>(op.q + token * op.q_stride + head * MAX_LATENT_RANK);
#pragma unroll 4
        for (int i = 0; i < MMA_SIDE; i++) {
            const char *from = address_in_lane(own, i);
            for (int column = lane * 8; column < MAX_LATENT_RANK; column += WARP * 8)
                copy_async(shared_address(staging.at(b.first_row() + i, column)),
                           from + column * sizeof(bf16), from);
        }
        for (int piece = lane / MMA_SIDE; piece < MAX_LATENT_ROPE / 8; piece += 2)
            copy_async(shared_address(b.shared.rotary_queries) + piece_offset(row, piece),
                       op.q_rope + token * op.q_rope_stride + head * op.q_rope_step + piece * 8, item >= 0);
        copy_commit();
    }

    __device__ __forceinline__ void start_row(int half)
    {
        const key_range &range = b.shared.range;
        int row = b.row_of(half), item = b.item_of(row), last = NO_POSITION; /* An absent row sees no key. */
        float2 total = stats[half] = {NO_PEAK, 0};
        if (item >= 0)
            last = b.p.op.kv.positions[item / b.p.op.n_heads];
        last_key[half] = last - range.first_key;
        if (thread_now() % 4 == 0)
            b.shared.total_stats[row] = total;
    }

    __device__ __forceinline__ void start()
    {
        key_tile staging = {b.tile(b.STAGES - 1)};
        copy_queries(staging);
        unrolled<2>([&](int half) { start_row(half); });
        copy_wait<0>();
        publish_to_groups();
        meet(SCORED, GROUP_THREADS);
        uint32_t first = shared_address(
            staging.at(b.first_row() + thread_now() % MMA_SIDE, thread_now() % WARP / MMA_SIDE * 8));
        unrolled<LATENT_STEPS>([&](int step) {
            load_tiles(q[step], (first ^ step % LINE_STEPS * 32) + step / LINE_STEPS * PANEL_BYTES);
        });
        pin(q);
        publish_to_groups();
        b.shared.queries_read.arrive();
    }

    /* Operands cannot be in the lowest 24 registers, which leaves room for all steps but one. So the first
     * of each of the two batches waits down there, and they take turns. With a third batch, ptxas 13.0
     * overwrites a step. */
    template <bool ADDS>
    DEVICE void begin_with_copy(float (&scores)[KEYS / 8][4], const uint32_t (&step)[4], uint64_t keys)
    {
        uint32_t copy[4];
        unrolled<4>([&](int i) { copy[i] = __shfl_sync(ALL_LANES, step[i], thread_now()); });
        pin(scores);
        group_begin();
        group_mma<false, ADDS>(scores, copy, keys);
    }

    __device__ void pass_weights(unsigned tile) const
    {
        b.shared.weighed[tile % b.STAGES].arrive();
    }

    __device__ __forceinline__ void score(float (&scores)[KEYS / 8][4], unsigned tile, bool holds_weights)
    {
        constexpr int EARLY_STEPS =
            Keys::feed::EARLY_PANELS ? Keys::feed::EARLY_PANELS * LINE_STEPS : LATENT_STEPS - 1;
        /* A reduction lands in a uniform register. Otherwise all steps' operands are worked out first, and
         * spill. */
        auto find_keys = [&] {
            return describe_lines(__reduce_max_sync(ALL_LANES, shared_address(b.tile(tile))));
        };
        uint64_t keys = find_keys(), rotary = describe_lines(shared_address(b.shared.rotary_queries));
        auto bytes = [](int panel, int step) { return (panel * PANEL_BYTES + step * MMA_SIDE * 2) >> 4; };
        auto of_step = [&](int step) { return keys + bytes(step / LINE_STEPS, step % LINE_STEPS); };
        begin_with_copy<false>(scores, q[0], of_step(0));
        unrolled<EARLY_STEPS - 1>([&](int i) { group_mma(scores, q[i + 1], of_step(i + 1)); });
        group_finish();
        if (holds_weights)
            pass_weights(tile - 1);
        if constexpr (Keys::feed::EARLY_PANELS > 0) {
            Keys::feed::await(b.shared.feed, tile, true);
            keys = find_keys();
        }
        begin_with_copy<true>(scores, q[EARLY_STEPS], of_step(EARLY_STEPS));
        if constexpr (Keys::feed::EARLY_PANELS > 0)
            unrolled<LATENT_STEPS - EARLY_STEPS - 1>(
                [&](int i) { group_mma(scores, q[EARLY_STEPS + 1 + i], of_step(EARLY_STEPS + 1 + i)); });
        unrolled<LINE_STEPS>(
            [&](int step) { group_mma(scores, rotary + bytes(0, step), of_step(LATENT_STEPS + step)); });
        group_finish();
        pin(scores);
    }

    __device__ __forceinline__ void weigh(float (&scores)[KEYS / 8][4], unsigned tile, int half)
    {
        float scale = b.p.op.scale * LOG2_E;
        float peak = slack_peak(stats[half].x, __fmul_rn(warp_max<4>(best_score(scores, half)), scale));
        float rescale = power_of_two(stats[half].x - peak), mass = __fmul_rn(stats[half].y, rescale);
        uint32_t pairs = b.own_pairs(b.tile(tile) + LATENT_PANELS * PANEL_BYTES, half);
        unrolled<KEYS / 8>([&](int piece) {
            float low = key_weight(scores[piece][2 * half], scale, peak),
                  high = key_weight(scores[piece][2 * half + 1], scale, peak);
            mass += low + high;
            b.store_pair(pairs, piece, pack_bf16(low, high));
        });
        stats[half] = {peak, mass};
        if (thread_now() % 4 == 0)
            b.shared.rescales[tile % b.STAGES][b.row_of(half)] = rescale;
    }

    __device__ __forceinline__ void end_split(int split, int half)
    {
        float2 part = {stats[half].x, warp_sum<4>(stats[half].y)};
        int row = b.row_of(half), item = b.item_of(row);
        stats[half] = {NO_PEAK, 0};
        if (thread_now() % 4)
            return;
        float2 total = b.shared.total_stats[row];
        fold_step fold = fold_stats(total, part);
        b.shared.factors[split % 2][row] = {fold, inverse_mass(total.y)};
        b.shared.total_stats[row] = split + 1 < b.shared.range.work.n_folded ? total : stats[half];
        if (item >= 0 && leaves_parts(b.p))
            b.p.part_stats[b.part_item(split, item)] = total;
    }

    __device__ __forceinline__ void run()
    {
        const key_range &range = b.shared.range;
        start();
        int tile = 0;
        for (int split = agreed(range.work.first_split); split < (int)agreed(range.work.end_split); split++) {
            for (int end = agreed(b.end_tile(split)); tile < end; tile++) {
                /* If it can, it scores first, so that the tensor cores add while it weighs. */
                bool holds_weights = tile > 0 && Keys::feed::is_ready(b.shared.feed, tile);
                if (tile > 0 && !holds_weights)
                    pass_weights(tile - 1);
                float scores[KEYS / 8][4];
                Keys::feed::await(b.shared.feed, tile);
                score(scores, tile, holds_weights);
                meet(SCORED, GROUP_THREADS);
                if (__any_sync(ALL_LANES, min(last_key[0], last_key[1]) < (tile + 1) * KEYS - 1)) {
                    unrolled<2>([&](int half) { hide_keys(scores, half, last_key[half] - tile * KEYS); });
                    Keys::feed::clear_tail(b.tile(tile), range.n_keys() - tile * KEYS);
                }
                unrolled<2>([&](int half) { weigh(scores, tile, half); });
                if (tile + 1 == end)
                    unrolled<2>([&](int half) { end_split(split, half); });
                publish_to_groups();
            }
        }
        pass_weights(tile - 1);
    }
};

template <typename Keys> struct adder {
    static constexpr int COLUMNS = MAX_LATENT_RANK / 2, PARTS = 2, PART_COLUMNS = COLUMNS / PARTS,
                         PIECES = PART_COLUMNS / 8;
    static constexpr int STEPS = COLUMNS / MMA_SIDE;

    const latent_block<Keys> &b;
    float sums[PARTS][PIECES][4];

    DEVICE int first_column()
    {
        return thread_now() / GROUP_THREADS * COLUMNS;
    }

    __device__ float *sums_of(int piece, int half)
    {
        return &sums[piece / PIECES][piece % PIECES][2 * half];
    }

    __device__ __forceinline__ void add(unsigned tile)
    {
        float rescale[2];
        unrolled<2>([&](int half) { rescale[half] = b.shared.rescales[tile % b.STAGES][b.row_of(half)]; });
        if (__any_sync(ALL_LANES, rescale[0] != 1 || rescale[1] != 1))
            unrolled<PARTS * PIECES, 4>(
                [&](int piece, int i) { sums_of(piece, i / 2)[i % 2] *= rescale[i / 2]; });
        uint32_t keys = agreed(shared_address(b.tile(tile)));
        add_weighed(sums, keys + LATENT_PANELS * PANEL_BYTES,
                    keys + agreed(key_tile::offset(0, first_column())));
    }

    __device__ bool adds_to_total(int split) const
    {
        return split > 0 && split < b.shared.range.work.n_folded;
    }

    /* This thread's place in a step of 16 columns. */
    __device__ float4 *total_of(int split, int item, int step) const
    {
        return reinterpret_cast<float4 *>(b.p.part_sums +
                                          (b.part_item(split, item) * MAX_LATENT_RANK +
                                           (first_column() + step * MMA_SIDE + thread_now() % 4 * 4)));
    }

    /* The usual fold, in which no peak has moved, need not wait for memory. With many rows that gains
     * nothing. */
    __device__ __forceinline__ bool fold_in_cache(int split)
    {
        fold_step folds[2];
        unrolled<2>([&](int half) { folds[half] = b.shared.factors[split % 2][b.row_of(half)].fold; });
        if (!adds_to_total(split) || b.shared.n_items > ROWS / 2 ||
            __any_sync(ALL_LANES, folds[0].keep != 1 || folds[1].keep != 1))
            return false;
        unrolled<2>([&](int half) {
            int item = b.item_of(b.row_of(half));
            if (item < 0)
                return;
            float4 *total = total_of(split, item, 0);
            unrolled<STEPS>([&](int step) {
                const float *low = sums_of(2 * step, half), *high = sums_of(2 * step + 1, half);
                asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(total + 4 * step),
                             "f"(folds[half].addend(low[0])), "f"(folds[half].addend(low[1])),
                             "f"(folds[half].addend(high[0])), "f"(folds[half].addend(high[1]))
                             : "memory");
            });
        });
        return true;
    }

    /* Folds COUNT steps of 16 columns into their part, or for the output into the first stage. */
    template <bool IS_OUTPUT, int FIRST, int COUNT> __device__ __forceinline__ void fold_steps(int split)
    {
        int item = b.item_of(b.row_of(0));
        if (item < 0)
            return;
        int other = b.item_of(b.row_of(1)), apart = (Keys::SHARED ? other - item : 8) * (MAX_LATENT_RANK / 4);
        bool has_row[] = {true, other >= 0}, has_total = adds_to_total(split);
        float4 *total = total_of(split, item, FIRST);
        float4 before[COUNT][2];
        unrolled<COUNT, 2>([&](int i, int half) {
            before[i][half] = has_total && has_row[half] ? __ldcg(&total[half * apart + 4 * i]) : float4{};
        });
        unrolled<2>([&](int half) {
            split_factors factors = b.shared.factors[split % 2][b.row_of(half)];
            unrolled<COUNT>([&](int i) {
                int piece = 2 * (FIRST + i);
                const float *low = sums_of(piece, half), *high = sums_of(piece + 1, half);
                float4 &sum = before[i][half];
                sum = {factors.fold(sum.x, low[0]), factors.fold(sum.y, low[1]), factors.fold(sum.z, high[0]),
                       factors.fold(sum.w, high[1])};
                if constexpr (IS_OUTPUT) {
                    stage_output(half, piece, sum.x, sum.y, factors.inverse);
                    stage_output(half, piece + 1, sum.z, sum.w, factors.inverse);
                } else if (has_row[half]) {
                    total[half * apart + 4 * i] = sum;
                }
            });
        });
    }

    __device__ __forceinline__ void stage_output(int half, int piece, float low, float high,
                                                 float inverse) const
    {
        b.store_pair(b.own_pairs(b.tile(0) + key_tile::offset(0, first_column()), half), piece,
                     output_pair(low, high, inverse));
    }

    /* Each round waits for memory once, and frees the registers for a larger one. */
    template <bool IS_OUTPUT> __device__ __forceinline__ void fold(int split)
    {
        fold_steps<IS_OUTPUT, 0, 1>(split);
        fold_steps<IS_OUTPUT, 1, 3>(split);
        fold_steps<IS_OUTPUT, 4, 5>(split);
        fold_steps<IS_OUTPUT, 9, 7>(split);
    }

    __device__ __forceinline__ void write_output() const
    {
        int column = first_column() + thread_now() % WARP * 8,
            end = min(b.first_row() + MMA_SIDE, b.shared.n_items);
        __syncwarp();
#pragma unroll 4
        for (int row = b.first_row(); row < end; row++)
            *reinterpret_cast<uint4 *>(b.p.op.out + (size_t)b.item_of(row) * MAX_LATENT_RANK + column) =
                *reinterpret_cast<const uint4 *>(key_tile{b.tile(0)}.at(row, column));
    }

    __device__ __forceinline__ void run()
    {
        const portion &work = b.shared.range.work;
        auto feed = b.keys.open(b.p, b.shared.range, b.shared.feed);
        feed.start();
        b.shared.queries_read.await(0);
        feed.fill_last_stage();
        for (int split = work.first_split, tile = 0; split < work.end_split; split++) {
            unrolled<PARTS * PIECES, 4>([&](int piece, int i) { sums_of(piece, i / 2)[i % 2] = 0; });
            int end = b.end_tile(split);
            do {
                b.shared.weighed[(unsigned)tile % b.STAGES].await((unsigned)tile / b.STAGES);
                add(tile);
                feed.refill(tile);
            } while (++tile < end);
            if (split + 1 == work.n_splits && work.n_folded == work.n_splits) {
                fold<true>(split);
                write_output();
                return;
            }
            if (!fold_in_cache(split))
                fold<false>(split);
        }
    }
};

/* Rows count from the batch's first, or else from the first of the plan's list. */
template <typename Memory>
DEVICE void set_rows(Memory &shared, int n_heads, int first_row, int n_rows, const int *listed)
{
    int first_token = first_row / n_heads, index = first_token + threadIdx.x;
    if (threadIdx.x == 0)
        shared.first_head = first_row - first_token * n_heads, shared.n_items = n_rows;
    if (index * n_heads < first_row + n_rows)
        shared.shifts[threadIdx.x] = first_row + (listed ? (__ldcg(listed + index) - index) * n_heads : 0);
}

/* Each of these awaits the inputs, and is false if the block has nothing to do. */
template <typename Memory> DEVICE bool take_portion(const decode_params &p, Memory &shared)
{
    portion work = plan_portion(p);
    int first = blockIdx.x % p.n_row_tiles * ROWS, n_rows = min(work.n_tokens * p.op.n_heads - first, ROWS);
    set_rows(shared, p.op.n_heads, work.first_token * p.op.n_heads + first, max(n_rows, 0), nullptr);
    if (threadIdx.x == 0)
        shared.range = {work, split_start(p.first_level, work.first_split), portion_end_key(p, work)};
    __syncthreads();
    await_inputs();
    return n_rows > 0 && begin_portion(p, work);
}

template <typename Memory>
DEVICE bool take_piece(const decode_params &p, const decode_plan &plan, Memory &shared)
{
    await_inputs();
    if ((int)blockIdx.x >= __ldcg(plan.n_pieces))
        return false;
    decode_piece piece = read_piece(plan, blockIdx.x);
    set_rows(shared, p.op.n_heads, piece.first_row, piece.n_rows, piece.is_shared ? plan.listed : nullptr);
    portion work = {};
    work.length = piece.end_key, work.table = piece.table, work.n_folded = piece.n_folded;
    work.first_split = piece.first_split, work.end_split = splits_before(p.first_level, piece.end_key);
    work.n_splits = work.end_split + !piece.is_whole;
    if (threadIdx.x == 0)
        shared.range = {work, piece.first_key, piece.end_key};
    __syncthreads();
    return true;
}

template <typename Keys>
static __global__ void __launch_bounds__(THREADS, 1)
    latent_kernel(const __grid_constant__ decode_params p, const __grid_constant__ Keys keys,
                  const decode_plan plan, quick_divisor by_heads)
{
    if constexpr (HAS_WARP_GROUPS) {
        extern __shared__ __align__(1024) char latent_bytes[];
        latent_block<Keys> block = {p, keys, *reinterpret_cast<latent_memory<Keys> *>(latent_bytes)};
        clear_padding(p.op);
        if (threadIdx.x == 0) {
            block.shared.by_heads = by_heads;
            block.shared.queries_read.open(GROUP_THREADS);
            unrolled<block.STAGES>([&](int stage) { block.shared.weighed[stage].open(GROUP_THREADS); });
            block.shared.feed.open();
        }
        if (!(p.row_parts ? take_piece(p, plan, block.shared) : take_portion(p, block.shared)))
            return;
        if (warp_index() < ADDERS / WARP) {
            use_registers<ADDER_REGISTERS>();
            adder<Keys>{block}.run();
        } else {
            use_registers<SCORER_REGISTERS>();
            scorer<Keys>{block}.run();
        }
    }
}

template <typename Keys> static void launch_latent(cuda_attention *a, decode_params p, const Keys &keys)
{
    static_assert(sizeof(latent_memory<Keys>) <= 227 * 1024);
    decode_plan plan = {};
    int grid = decode_grid(p);
    if (p.op.n_heads >= ROWS) /* Each token then keeps the tensor cores busy by itself. */
        p.op.groups.shared = {};
    bool shares = p.op.groups.shared.members;
    if (shares || (p.op.groups.starts && p.n_groups > 1)) {
        plan = cuda_plan_decode(a, p,
                                {.n_kv_heads = 1,
                                 .tile_rows = ROWS,
                                 .grains_in_share = GRAINS_IN_SHARE,
                                 .least_grain = 1024,
                                 .jobs_at_once = 1});
        p.row_parts = plan.n_parts;
        grid = (int)most_pieces(p.n_groups, (size_t)p.op.n_rows * p.op.n_heads, ROWS,
                                GRAINS_IN_SHARE * a->n_processors, shares);
    }
    auto launch_with = [&](auto source) {
        launch(latent_kernel<decltype(source)>, grid, THREADS, sizeof(latent_memory<Keys>), a->stream, p,
               source, plan, quick_divisor::of(p.op.n_heads));
    };
    shares ? launch_with(shared_keys<Keys>{keys}) : launch_with(keys);
    cuda_decode_merge(a, p);
}

bool cuda_latent_takes(const attention_op *op)
{
    return device_has_warp_groups() && op->n_heads >= MMA_SIDE && op->v_dim == MAX_LATENT_RANK &&
           op->rope_dim == MAX_LATENT_ROPE;
}

void cuda_latent_decode(cuda_attention *attention, const attention_op *op)
{
    CHECK(op->n_rows <= attention->max_decode_rows); /* Even a group's only part takes scratch memory. */
    /* A fold costs more the more heads there are, and they also give more blocks to share out. */
    split_level splits = op->n_heads > ROWS / 2 ? first_splits(16, 1024) : first_splits(8, 256);
    decode_params p = plan_decode(attention, op, 1, ROWS, 1, splits);
    if (kv_is_fp8(&op->kv)) {
        CHECK(coded_feed::row_type::describes(op->kv));
        return launch_latent(attention, p, coded_pages{});
    }
    launch_latent(attention, p,
                  whole_pages{describe_rows(op->kv.cache, op->kv.row_width, KEYS, LATENT_PANELS + 1)});
}
