/* MLA decode on Hopper. A block takes 64 (token, head) rows, and walks its keys a page at a time.
 *
 * One warp group scores a page and turns the scores into weights, while two others add up the page before,
 * each for half of the latent, and load the pages ahead. Their sums fill the registers, so a total that is
 * being folded waits in its part of the scratch memory.
 *
 * The copy engine brings whole BF16 pages. The adders load the others, which need zeros or decoding. */
#include "backend/cuda/attention_fp8.cuh"
#include "backend/cuda/attention_splits.cuh"
#include "backend/cuda/tensor_copy.cuh"

constexpr int ROWS = 64, KEYS = PAGE_TOKENS, STAGES = 3;
constexpr int ADDERS = 2 * GROUP_THREADS, THREADS = GROUP_THREADS + ADDERS;
constexpr int PANEL_BYTES = KEYS * LINE_BYTES, LATENT_PANELS = MAX_LATENT_RANK / LINE_ITEMS;
constexpr int LINE_STEPS = LINE_ITEMS / MMA_SIDE, LATENT_STEPS = LATENT_PANELS * LINE_STEPS;
constexpr int SCORER_REGISTERS = 184, ADDER_REGISTERS = 160;

/* Barriers. The first two have one for each stage. */
constexpr int LOADED = 1, WEIGHED = LOADED + STAGES, ADDED = WEIGHED + STAGES, SCORED = ADDED + 1;

/* A page: the latent's panels, then one of rotary channels, which its weights replace. */
struct page_tile {
    char *base;

    DEVICE int offset(int down, int across)
    {
        return down * LINE_BYTES + across / LINE_ITEMS * PANEL_BYTES;
    }

    __device__ char *at(int row, int column) const
    {
        return base + column / LINE_ITEMS * PANEL_BYTES + piece_offset(row, column % LINE_ITEMS / 8);
    }
};

struct split_factors {
    fold_step fold;
    float inverse;
};

/* Registers are short, so whatever the loops can do without waits here. */
struct latent_memory {
    char pages[STAGES][(LATENT_PANELS + 1) * PANEL_BYTES];
    char rotary_queries[ROWS * LINE_BYTES];
    float rescales[STAGES][ROWS];
    split_factors factors[2][ROWS]; /* of even and odd splits */
    float2 total_stats[ROWS];
    arrival arrivals[STAGES];
    portion work;
    int first_key, end_key, table;
    int end_copied_key; /* The copy engine brings the pages before it. */
};
static_assert(sizeof(latent_memory) <= 227 * 1024);

/* Read anew each time, or the compiler would keep every address that follows from it in a register. */
DEVICE int thread_now()
{
    int index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}

/* What all three warp groups know. A thread has two rows, eight apart. */
struct latent_block {
    const decode_params &p;
    const CUtensorMap &rows;
    latent_memory &shared;

    DEVICE int row_of(int half)
    {
        unsigned thread = thread_now();
        return thread % GROUP_THREADS / WARP * MMA_SIDE + half * 8 + thread % WARP / 4;
    }

    /* Counts (token, head) pairs over the batch; -1 past the group's end. */
    __device__ int item_of(int half) const
    {
        int n_items = p.op.group_rows * p.op.n_heads, item = blockIdx.x % p.n_row_tiles * ROWS + row_of(half);
        return item < n_items ? (int)blockIdx.x / p.n_row_tiles * n_items + item : -1;
    }

    __device__ size_t part_item(int split, int item) const
    {
        return (size_t)max(split + 1 - shared.work.n_folded, 0) * p.op.n_rows * p.op.n_heads + item;
    }

    __device__ int split_end(int split) const
    {
        return min(split_start(p.first_level, split + 1), shared.end_key);
    }
};

/* The pair at `column`, or zeros from `width` on. Written out, since the compiler would spill addresses. */
DEVICE uint32_t load_below(const uint32_t *pairs, int column, int width)
{
    uint32_t pair = 0;
    asm volatile("{.reg .pred inside; setp.lt.s32 inside, %2, %3; @inside ld.global.b32 %0, [%1];}"
                 : "+r"(pair)
                 : "l"(pairs + column / 2), "r"(column), "r"(width)
                 : "memory");
    return pair;
}

struct scorer {
    const latent_block &b;
    uint32_t q[LATENT_STEPS][4];
    int position[2]; /* less this thread's first column */
    float2 stats[2]; /* The mass in `stats` is that of this thread's keys alone. */

    __device__ __forceinline__ void load_queries(int half)
    {
        const attention_op &op = b.p.op;
        int item = b.item_of(half), head = max(item, 0) % op.n_heads; /* An absent row sees no key. */
        int64_t token = max(item, 0) / op.n_heads;
        auto *latent =
            reinterpret_cast<const uint32_t *>(op.q + token * op.q_stride + head * op.v_dim + lane_column());
        auto *rotary = reinterpret_cast<const uint32_t *>(op.q_rope + token * op.q_rope_stride +
                                                          head * op.q_rope_step + lane_column());
        unrolled<MAX_LATENT_ROPE / 8>([&](int piece) {
            store_pair(own_pairs(b.shared.rotary_queries, half), piece,
                       load_below(rotary, piece * 8, op.rope_dim));
        });
        unrolled<MAX_LATENT_RANK / 8>(
            [&](int piece) { q[piece / 2][piece % 2 * 2 + half] = load_below(latent, piece * 8, op.v_dim); });
        position[half] = item >= 0 ? op.kv.positions[token] - lane_column() : NO_POSITION;
        stats[half] = {NO_PEAK, 0};
        if (threadIdx.x % 4 == 0)
            b.shared.total_stats[b.row_of(half)] = stats[half];
    }

    /* This thread's place in the first piece of one of its rows. */
    DEVICE uint32_t own_pairs(char *panel, int half)
    {
        return shared_address(panel) + piece_offset(latent_block::row_of(half), 0) + thread_now() % 4 * 4;
    }

    DEVICE void store_pair(uint32_t pairs, int piece, uint32_t pair)
    {
        asm volatile("st.shared.b32 [%0], %1;" ::"r"(pairs ^ piece * 16), "r"(pair) : "memory");
    }

    /* Operands cannot be in the lowest 24 registers, which leaves room for all steps but one. So the first
     * and the last wait down there, and take turns. */
    DEVICE void begin_with_copy(float (&scores)[KEYS / 8][4], const uint32_t (&step)[4], uint64_t keys)
    {
        uint32_t copy[4];
        unrolled<4>([&](int i) { copy[i] = __shfl_sync(ALL_LANES, step[i], thread_now()); });
        pin(scores);
        group_begin();
        group_mma(scores, copy, keys);
    }

    __device__ __forceinline__ void score(float (&scores)[KEYS / 8][4], int stage)
    {
        uint64_t keys = describe_lines(shared_address(b.shared.pages[stage]));
        uint64_t rotary = describe_lines(shared_address(b.shared.rotary_queries));
        auto bytes = [](int panel, int step) { return (panel * PANEL_BYTES + step * MMA_SIDE * 2) >> 4; };
        auto of_step = [&](int step) { return keys + bytes(step / LINE_STEPS, step % LINE_STEPS); };
        begin_with_copy(scores, q[0], of_step(0));
        unrolled<LATENT_STEPS - 2>([&](int i) { group_mma(scores, q[i + 1], of_step(i + 1)); });
        group_finish();
        begin_with_copy(scores, q[LATENT_STEPS - 1], of_step(LATENT_STEPS - 1));
        unrolled<LINE_STEPS>(
            [&](int step) { group_mma(scores, rotary + bytes(0, step), of_step(LATENT_STEPS + step)); });
        group_finish();
        pin(scores);
    }

    __device__ __forceinline__ void weigh(float (&scores)[KEYS / 8][4], int stage, int first_key, int half)
    {
        float scale = b.p.op.scale * LOG2_E, top = -INFINITY;
        int last = position[half] - first_key;
        unrolled<KEYS / 8, 2>([&](int piece, int i) {
            float &score = scores[piece][2 * half + i];
            score = piece * 8 + i <= last ? score : -INFINITY;
            top = fmaxf(top, score);
        });
        float peak = fmaxf(stats[half].x, __fmul_rn(warp_max<4>(top), scale));
        float rescale = power_of_two(stats[half].x - peak), mass = __fmul_rn(stats[half].y, rescale);
        uint32_t pairs = own_pairs(b.shared.pages[stage] + LATENT_PANELS * PANEL_BYTES, half);
        unrolled<KEYS / 8>([&](int piece) {
            float low = key_weight(scores[piece][2 * half], scale, peak),
                  high = key_weight(scores[piece][2 * half + 1], scale, peak);
            mass += low + high;
            store_pair(pairs, piece, pack_bf16(low, high));
        });
        stats[half] = {peak, mass};
        if (thread_now() % 4 == 0)
            b.shared.rescales[stage][b.row_of(half)] = rescale;
    }

    __device__ __forceinline__ void end_split(int split, int half)
    {
        float2 part = {stats[half].x, warp_sum<4>(stats[half].y)};
        int row = b.row_of(half), item = b.item_of(half);
        stats[half] = {NO_PEAK, 0};
        if (thread_now() % 4 || item < 0)
            return;
        float2 total = b.shared.total_stats[row];
        fold_step fold = fold_stats(total, part);
        b.shared.factors[split % 2][row] = {fold, inverse_mass(total.y)};
        b.p.part_stats[b.part_item(split, item)] = total;
        b.shared.total_stats[row] = split + 1 < b.shared.work.n_folded ? total : stats[half];
    }

    __device__ __forceinline__ void run()
    {
        unrolled<2>([&](int half) { load_queries(half); });
        pin(q);
        publish_to_groups();
        for (int split = b.shared.work.first_split, key = b.shared.first_key, stage = 0;
             split < b.shared.work.end_split; split++) {
            for (int end = b.split_end(split); key < end; key += KEYS, stage = (stage + 1) % STAGES) {
                float scores[KEYS / 8][4] = {};
                if (key < b.shared.end_copied_key)
                    b.shared.arrivals[stage].await((key - b.shared.first_key) / (KEYS * STAGES));
                else
                    meet(LOADED + stage, THREADS);
                score(scores, stage);
                meet(SCORED, GROUP_THREADS);
                unrolled<2>([&](int half) { weigh(scores, stage, key, half); });
                if (key + KEYS >= end)
                    unrolled<2>([&](int half) { end_split(split, half); });
                publish_to_groups();
                arrive(WEIGHED + stage, THREADS);
            }
        }
    }
};

template <bool FP8> struct adder {
    using coded = coded_part<KEYS, MAX_LATENT_RANK, ADDERS>;
    static constexpr int PARTS = 2, PART_COLUMNS = MAX_LATENT_RANK / 2 / PARTS, PIECES = PART_COLUMNS / 8;

    const latent_block &b;
    float sums[PARTS][PIECES][4];
    int next_key, next_page; /* The page's number is fetched a page ahead. */

    __device__ __forceinline__ void fetch_page_number()
    {
        bool exists = next_key < min(b.shared.end_key, b.shared.work.length);
        next_page = exists ? b.p.op.kv.pages[b.shared.table + next_key / PAGE_TOKENS] : 0;
    }

    __device__ __forceinline__ void load_page(page_tile to) const
    {
        const attention_op &op = b.p.op;
        int stride = kv_row_bytes(&op.kv) / 2, n_keys = b.shared.work.length - next_key,
            column = thread_now() % 8 * 8;
        const bf16 *rows = page_rows(op.kv, stride, next_page, 0);
        if constexpr (FP8)
            coded::fill(to, 0, op.kv.fp8, coded_columns::latent(op.kv.fp8, 0), rows, n_keys);
#pragma unroll 1
        for (int row = thread_now() / 8; row < KEYS; row += ADDERS / 8) {
            const bf16 *from = rows + (row * stride + column);
            uint32_t line = shared_address(to.at(row, column));
            if constexpr (!FP8)
                unrolled<LATENT_PANELS>([&](int panel) {
                    copy_async(line + panel * PANEL_BYTES, from + panel * LINE_ITEMS,
                               row < n_keys && panel * LINE_ITEMS + column < op.v_dim);
                });
            copy_async(line + LATENT_PANELS * PANEL_BYTES, from + (FP8 ? op.kv.fp8.plain_at / 2 : op.v_dim),
                       row < n_keys && column < op.rope_dim);
        }
    }

    __device__ __forceinline__ void copy_page(int stage) const
    {
        arrival &page = b.shared.arrivals[stage];
        page.expect(sizeof b.shared.pages[stage]);
#pragma unroll 1
        for (int panel = 0; panel <= LATENT_PANELS; panel++)
            page.copy_panel(b.shared.pages[stage] + panel * PANEL_BYTES, b.rows, next_page * PAGE_TOKENS,
                            panel * LINE_ITEMS);
    }

    __device__ __forceinline__ void load_next(int stage)
    {
        bool is_copied = next_key < b.shared.end_copied_key;
        if (is_copied && thread_now() == 0)
            copy_page(stage);
        else if (!is_copied && next_key < b.shared.end_key)
            load_page({b.shared.pages[stage]});
        copy_commit();
        next_key += KEYS;
        fetch_page_number();
    }

    template <int PENDING> __device__ __forceinline__ void hand_over(int stage, int key) const
    {
        if (key < b.shared.end_copied_key || key >= b.shared.end_key)
            return;
        copy_wait<PENDING>();
        if constexpr (FP8)
            coded::decode(page_tile{b.shared.pages[stage]}, 0, coded_columns::latent(b.p.op.kv.fp8, 0));
        publish_to_groups();
        arrive(LOADED + stage, THREADS);
    }

    DEVICE int first_column(int part)
    {
        return (thread_now() / GROUP_THREADS * PARTS + part) * PART_COLUMNS;
    }

    __device__ __forceinline__ void add(int stage)
    {
        unrolled<2>([&](int half) {
            float rescale = b.shared.rescales[stage][b.row_of(half)];
            unrolled<PARTS * PIECES, 2>(
                [&](int j, int i) { sums[j / PIECES][j % PIECES][2 * half + i] *= rescale; });
        });
        uint32_t page = shared_address(b.shared.pages[stage]);
        uint64_t weights = describe_lines(page + LATENT_PANELS * PANEL_BYTES);
        uint64_t values = describe_lines(page + page_tile::offset(0, first_column(0)), PANEL_BYTES);
        unrolled<PARTS>([&](int part) { pin(sums[part]); });
        group_begin();
        unrolled<KEYS / MMA_SIDE, PARTS>([&](int step, int part) {
            group_mma<true>(sums[part], weights + (step * MMA_SIDE * 2 >> 4),
                            values + (page_tile::offset(step * MMA_SIDE, part * PART_COLUMNS) >> 4));
        });
        group_finish();
        unrolled<PARTS>([&](int part) { pin(sums[part]); });
    }

    /* Folds some of a row's sums into their part, or into the output if that part is the only one and whole.
     */
    template <int HALF, int FIRST, int COUNT> __device__ __forceinline__ void fold_pieces(int split) const
    {
        const portion &work = b.shared.work;
        split_factors factors = b.shared.factors[split % 2][b.row_of(HALF)];
        int item = b.item_of(HALF), width = b.p.op.v_dim, first = first_column(0) + FIRST * 8;
        int n_pieces = item < 0 ? 0 : (width - first) / 8;
        bool has_total = split > 0 && split < work.n_folded;
        bool is_last = split + 1 == work.n_splits && work.n_folded == work.n_splits;
        float *total = b.p.part_sums + b.part_item(split, item) * width + first + lane_column();
        bf16 *out = b.p.op.out + (int64_t)item * width + first + lane_column();
        float2 before[COUNT];
        unrolled<COUNT>([&](int i) {
            before[i] = has_total && i < n_pieces ? *reinterpret_cast<float2 *>(total + i * 8) : float2{0, 0};
        });
        unrolled<COUNT>([&](int i) {
            const float *own = &sums[(FIRST + i) / PIECES][(FIRST + i) % PIECES][2 * HALF];
            float2 pair = {factors.fold(before[i].x, own[0]), factors.fold(before[i].y, own[1])};
            if (i < n_pieces && is_last)
                *reinterpret_cast<uint32_t *>(out + i * 8) = output_pair(pair.x, pair.y, factors.inverse);
            else if (i < n_pieces)
                *reinterpret_cast<float2 *>(total + i * 8) = pair;
        });
    }

    /* Each round waits for memory once, and frees the registers for a larger one. */
    __device__ __forceinline__ void end_split(int split)
    {
        fold_pieces<0, 0, 6>(split);
        fold_pieces<0, 6, 10>(split);
        fold_pieces<0, 16, 16>(split);
        fold_pieces<1, 0, 32>(split);
        unrolled<PARTS * PIECES, 4>([&](int j, int i) { sums[j / PIECES][j % PIECES][i] = 0; });
    }

    __device__ __forceinline__ void run()
    {
        next_key = b.shared.first_key;
        fetch_page_number();
#pragma unroll 1
        for (int stage = 0; stage < STAGES; stage++)
            load_next(stage);
        hand_over<STAGES - 1>(0, b.shared.first_key);
        for (int split = b.shared.work.first_split, key = b.shared.first_key, stage = 0;
             split < b.shared.work.end_split; split++) {
            for (int end = b.split_end(split); key < end; key += KEYS, stage = (stage + 1) % STAGES) {
                hand_over<STAGES - 2>((stage + 1) % STAGES, key + KEYS);
                meet(WEIGHED + stage, THREADS);
                add(stage);
                meet(ADDED, ADDERS);
                load_next(stage);
            }
            end_split(split);
        }
    }
};

/* The grid is (group, tile of rows) by portions. */
template <bool FP8>
static __global__ void __launch_bounds__(THREADS, 1)
    latent_kernel(const __grid_constant__ decode_params p, const __grid_constant__ CUtensorMap rows,
                  bool has_rows)
{
    if constexpr (HAS_WARP_GROUPS) {
        extern __shared__ __align__(1024) char latent_bytes[];
        int group = blockIdx.x / p.n_row_tiles;
        await_inputs();
        portion work = plan_portion(p, group, blockIdx.x % p.n_row_tiles == 0);
        if (work.first_split >= work.end_split)
            return;
        latent_block block = {p, rows, *reinterpret_cast<latent_memory *>(latent_bytes)};
        if (threadIdx.x == 0) {
            block.shared.work = work;
            block.shared.first_key = split_start(p.first_level, work.first_split);
            block.shared.end_key = portion_end_key(p, work);
            block.shared.end_copied_key =
                has_rows ? min(portion_end_key(p, work), work.length) / KEYS * KEYS : 0;
            unrolled<STAGES>([&](int stage) { block.shared.arrivals[stage].open(); });
            block.shared.table = p.op.kv.tables[group * p.op.group_rows];
        }
        __syncthreads();
        if (warp_index() < ADDERS / WARP) {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(ADDER_REGISTERS));
            adder<FP8>{block}.run();
        } else {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(SCORER_REGISTERS));
            scorer{block}.run();
        }
    }
}

void cuda_latent_decode(cuda_attention *attention, const attention_op *op)
{
    CHECK(op->n_rows <= attention->max_decode_rows); /* Even a group's only part takes scratch memory. */
    /* A fold costs more the more heads there are, and they also give more blocks to share out. */
    decode_params p = plan_decode(attention, op, 1, ROWS, 1, op->n_heads > ROWS / 2 ? 9 : 8);
    CUtensorMap rows = {};
    bool has_rows = !kv_is_fp8(&op->kv) && op->kv.row_width == MAX_LATENT_RANK + MAX_LATENT_ROPE &&
                    describe_rows(&rows, op->kv.cache, op->kv.row_width, KEYS);
    launch(kv_is_fp8(&op->kv) ? latent_kernel<true> : latent_kernel<false>, decode_grid(p), THREADS,
           sizeof(latent_memory), attention->stream, p, rows, has_rows);
    cuda_decode_merge(attention, p);
}
