/* Sparse attention on Hopper, at real models' widths: a persistent, warp-specialised FlashAttention in which
 * a job is 64 heads of one token.
 *
 * A loader gathers tiles of keys from where they lie. A scorer multiplies each by the queries, and turns the
 * scores into weights. Two adders, each for half of the channels, add up the values. Tiles pass through two
 * stages without regard to jobs, so one job's start overlaps the end of the one before. */
#include <type_traits>

#include "backend/cuda/attention/sparse_jobs.cuh"
#include "backend/cuda/attention/splits.cuh"
#include "backend/cuda/product/product.h"
#include "backend/cuda/runtime/coding.cuh"

constexpr int GROUPS = 4, THREADS = GROUPS * GROUP_THREADS, LINE_STEPS = LINE_ITEMS / MMA_SIDE;
constexpr int ADDER_REGISTERS = 160, SCORER_REGISTERS = 88, LOADER_REGISTERS = 104;
constexpr int N_PAIRS = LINE_ITEMS / 2, HEAD_BYTES = MAX_LATENT_RANK * sizeof(bf16);

/* For each tile of heads. A lone row is quicker in narrow parts, but each costs a batch about three tiles. */
constexpr int PART_TILES = 5;

enum { QUERIES_READ = 1 }; /* a barrier */

/* The last panel of a row holds its rotary channels. The queries' is multiplied from registers. */
template <typename Row> struct sparse_shape {
    static constexpr int QUERY_PANELS = (Row::N_CODED + Row::N_PLAIN) / LINE_ITEMS - 1;
    static constexpr bool HAS_WINDOW = QUERY_PANELS < LATENT_PANELS;
    using feed = std::conditional_t<Row::N_CODED == 0, plain_feed<Row>, coded_feed<Row>>;
};

/* What the scorer tells the adders with each tile. All but the first two are for a job's last. */
struct tile_note {
    float rescales[JOB_HEADS];
    bool ends_job, ends_block;
    sparse_job job;
    float inverses[JOB_HEADS];
    float2 angles[N_PAIRS];
};

template <typename Shape> struct sparse_memory {
    char queries[LATENT_PANELS * PANEL_BYTES];
    char tiles[STAGES][(Shape::QUERY_PANELS + 1) * PANEL_BYTES], weights[STAGES][PANEL_BYTES];
    tile_note notes[STAGES];
    tile_queue<STAGES> queue;
    arrival weighed[STAGES], queries_loaded;
};

/* Of the job's heads, a thread has two, eight apart. */
DEVICE int own_head(int half)
{
    return thread_now() % GROUP_THREADS / WARP * MMA_SIDE + half * 8 + thread_now() % WARP / 4;
}

DEVICE void prefetch_to_l2(const void *first, int bytes)
{
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes) : "memory");
}

template <typename Shape> DEVICE void load_keys(job_list &jobs, sparse_memory<Shape> &shared)
{
    key_walk walk = {jobs};
    typename Shape::feed feed = {};
    walk.advance();
    feed.begin(walk);
    for (unsigned tile = 0; walk.job.exists(); tile++) {
        walk.advance();
        shared.queue.await_room(tile);
        feed.fill(shared.tiles[tile % STAGES], shared.queue.filled[tile % STAGES], walk);
    }
    copy_commit();
    copy_wait<0>();
}

/* What a scoring thread needs of a row that has a window. */
struct row_extras {
    float2 angle; /* the cosine and sine of the lane's pair */
    float sinks[2];
};

template <typename Shape> struct scorer {
    const sparse_params &p;
    sparse_memory<Shape> &shared;
    uint32_t rotary[LINE_STEPS][4];
    float scales[2];
    float2 stats[2]; /* The mass is that of this thread's keys alone. */
    float2 angle;

    DEVICE bool leads()
    {
        return thread_now() % GROUP_THREADS == 0;
    }

    __device__ const bf16 *first_query(const sparse_job &job) const
    {
        return p.op.q + (size_t)job.row * p.op.q_stride + job.first_head * MAX_LATENT_RANK;
    }

    __device__ int count_heads(const sparse_job &job) const
    {
        return min(JOB_HEADS, p.op.n_heads - job.first_head);
    }

    __device__ __forceinline__ void load_queries(const sparse_job &job) const
    {
        if (!leads() || !job.exists())
            return;
        shared.queries_loaded.expect(sizeof shared.queries);
        asm volatile(
            "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
            "[%0], [%1, {0, %2, 0, %3}], [%4], %5;" ::"r"(shared_address(shared.queries)),
            "l"(&p.queries), "r"(job.first_head), "r"(job.row), "r"(shared_address(&shared.queries_loaded)),
            "l"(cache_policy<true>())
            : "memory");
    }

    __device__ __forceinline__ void prefetch(const sparse_job &job) const
    {
        const sparse_attention_op &op = p.op;
        if (!job.exists())
            return;
        if (leads())
            prefetch_to_l2(first_query(job), count_heads(job) * HEAD_BYTES);
        int thread = thread_now() % GROUP_THREADS, entry = thread * (LINE_BYTES / sizeof *op.chosen);
        if (entry < op.max_chosen && job.end_key >= op.max_chosen)
            prefetch_line(op.chosen + (size_t)job.row * op.max_chosen + entry);
        if (!Shape::HAS_WINDOW && thread < count_heads(job))
            prefetch_line(op.q_rope + (size_t)job.row * op.q_rope_stride +
                          (job.first_head + thread) * op.q_rope_step);
    }

    /* Absent heads repeat the last. */
    __device__ int head_of(const sparse_job &job, int half) const
    {
        return min(job.first_head + own_head(half), p.op.n_heads - 1);
    }

    /* Loaded a job ahead, since memory is slow to answer beside so many copies. */
    __device__ __forceinline__ row_extras load_extras(const sparse_job &job) const
    {
        row_extras extras = {};
        if (!Shape::HAS_WINDOW || !job.exists() || job.end_key == 0) /* A padding row's may be NaN. */
            return extras;
        const float *angles = p.op.angles + (size_t)job.row * 2 * N_PAIRS + thread_now() % WARP;
        extras.angle = {angles[0], angles[N_PAIRS]};
        unrolled<2>([&](int half) { extras.sinks[half] = p.op.sinks[head_of(job, half)]; });
        return extras;
    }

    __device__ __forceinline__ void load_rotary(const sparse_job &job)
    {
        unrolled<2, 2 * LINE_STEPS>([&](int half, int piece) {
            const bf16 *head =
                p.op.q_rope + (size_t)job.row * p.op.q_rope_stride + head_of(job, half) * p.op.q_rope_step;
            rotary[piece / 2][piece % 2 * 2 + half] =
                reinterpret_cast<const uint32_t *>(head)[piece * 4 + thread_now() % 4];
        });
    }

    /* The norm of a query only scales its scores. Squares are summed four at a time in BF16, whose errors
     * average out, and then by a product with ones. The last panel stays in `rotary`. */
    __device__ __forceinline__ void normalize(const sparse_job &job)
    {
        constexpr uint32_t ONES = 0x3f803f80;
        unsigned lane = thread_now() % WARP, first_line = thread_now() % GROUP_THREADS / WARP * MMA_SIDE;
        uint32_t first = shared_address(shared.queries) + piece_offset(first_line + lane % 16, lane / 16);
        float totals[4] = {};
        unrolled<LATENT_PANELS>([&](int panel) {
            uint32_t squares[4] = {};
            unrolled<LINE_STEPS>(
                [&](int step) { load_tiles(rotary[step], (first ^ step * 32) + panel * PANEL_BYTES); });
            unrolled<LINE_STEPS, 4>([&](int step, int i) {
                squares[i] = fma_bf16(rotary[step][i], rotary[step][i], squares[i]);
            });
            mma_bf16(totals, squares, ONES, ONES);
        });
        unrolled<2>([&](int half) {
            scales[half] *= job.end_key > 0 ? rsqrtf(totals[2 * half] / MAX_LATENT_RANK + p.op.eps) : 1;
        });
    }

    __device__ __forceinline__ void rotate()
    {
        unrolled<2 * LINE_STEPS>([&](int piece) {
            int lane = piece * 4 + thread_now() % 4;
            float cosine = __shfl_sync(ALL_LANES, angle.x, lane),
                  sine = __shfl_sync(ALL_LANES, angle.y, lane);
            unrolled<2>([&](int half) {
                uint32_t &pair = rotary[piece / 2][piece % 2 * 2 + half];
                float2 turned = rotated(unpack_bf16(pair), cosine, sine);
                pair = pack_bf16(turned.x, turned.y);
            });
        });
    }

    __device__ __forceinline__ void begin(const sparse_job &job, const row_extras &extras)
    {
        angle = extras.angle;
        unrolled<2>([&](int half) {
            scales[half] = p.op.scale * LOG2_E;
            stats[half] = Shape::HAS_WINDOW && job.first_key == 0
                              ? float2{extras.sinks[half] * LOG2_E, thread_now() % 4 == 0 ? 1.0f : 0}
                              : float2{NO_PEAK, 0};
        });
        if constexpr (!Shape::HAS_WINDOW)
            load_rotary(job);
    }

    __device__ __forceinline__ void score(float (&scores)[KEYS / 8][4], unsigned tile)
    {
        /* A reduction lands in a uniform register, which keeps all the steps' operands out of the others. */
        uint64_t keys =
            describe_lines(__reduce_max_sync(ALL_LANES, shared_address(shared.tiles[tile % STAGES])));
        uint64_t queries = describe_lines(__reduce_max_sync(ALL_LANES, shared_address(shared.queries)));
        auto offset = [](int step) {
            return (step / LINE_STEPS * PANEL_BYTES + step % LINE_STEPS * MMA_SIDE * 2) >> 4;
        };
        constexpr int STEPS = Shape::QUERY_PANELS * LINE_STEPS;
        pin(scores);
        pin(rotary);
        group_begin();
        group_mma<false, false>(scores, queries, keys);
        unrolled<STEPS - 1>([&](int i) { group_mma(scores, queries + offset(i + 1), keys + offset(i + 1)); });
        unrolled<LINE_STEPS>([&](int step) { group_mma(scores, rotary[step], keys + offset(STEPS + step)); });
        group_finish();
        pin(scores);
    }

    __device__ __forceinline__ void weigh(float (&scores)[KEYS / 8][4], unsigned stage, int half)
    {
        float scale = scales[half];
        float peak = slack_peak(stats[half].x, __fmul_rn(warp_max<4>(best_score(scores, half)), scale));
        float rescale = power_of_two(stats[half].x - peak), mass = __fmul_rn(stats[half].y, rescale);
        unsigned first = piece_offset(own_head(half), 0) + thread_now() % 4 * 4;
        unrolled<KEYS / 8>([&](int piece) {
            float low = key_weight(scores[piece][2 * half], scale, peak),
                  high = key_weight(scores[piece][2 * half + 1], scale, peak);
            mass += low + high;
            *reinterpret_cast<uint32_t *>(shared.weights[stage] + (first ^ piece * 16)) =
                pack_bf16(low, high);
        });
        stats[half] = {peak, mass};
        if (thread_now() % 4 == 0)
            shared.notes[stage].rescales[own_head(half)] = rescale;
    }

    __device__ __forceinline__ void finish(const sparse_job &job, tile_note &note) const
    {
        int part_item = job.part_item;
        unrolled<2>([&](int half) {
            float mass = warp_sum<4>(stats[half].y);
            int head = own_head(half);
            if (thread_now() % 4 == 0)
                note.inverses[head] = mass == 0 ? 0 : __fdividef(1, mass);
            if (thread_now() % 4 == 0 && part_item >= 0 && head < count_heads(job))
                p.stats[part_item + head] = {stats[half].x, mass};
        });
        if (Shape::HAS_WINDOW && thread_now() % GROUP_THREADS < N_PAIRS)
            note.angles[thread_now() % WARP] = angle;
        if (leads())
            note.job = job;
    }

    __device__ __forceinline__ void run(job_list &jobs)
    {
        sparse_job job = jobs.take();
        load_queries(job);
        row_extras extras = load_extras(job);
        for (unsigned tile = 0, round = 0; job.exists(); round++) {
            begin(job, extras);
            sparse_job next = jobs.take();
            extras = load_extras(next);
            prefetch(next);
            shared.queries_loaded.await(round);
            if constexpr (Shape::HAS_WINDOW) {
                normalize(job);
                rotate();
            }
            int n_left = job.end_key - job.first_key;
            do {
                unsigned stage = tile % STAGES;
                float scores[KEYS / 8][4];
                shared.queue.await_tile(tile);
                publish_to_groups();
                score(scores, tile++);
                if (n_left <= KEYS) {
                    meet(QUERIES_READ, GROUP_THREADS);
                    load_queries(next);
                }
                if (n_left < KEYS)
                    unrolled<2>([&](int half) { hide_keys(scores, half, n_left - 1); });
                unrolled<2>([&](int half) { weigh(scores, stage, half); });
                n_left -= KEYS;
                if (n_left <= 0)
                    finish(job, shared.notes[stage]);
                if (leads()) {
                    shared.notes[stage].ends_job = n_left <= 0;
                    shared.notes[stage].ends_block = !next.exists();
                }
                publish_to_groups();
                shared.weighed[stage].arrive();
            } while (n_left > 0);
            job = next;
        }
    }
};

/* Lane i of four gets word i of each. */
DEVICE void transpose_in_fours(uint32_t (&words)[4])
{
    unrolled<2, 2>([&](int round, int i) {
        int apart = 1 << round, low = round ? i : 2 * i;
        bool is_upper = thread_now() & apart;
        uint32_t other = __shfl_xor_sync(ALL_LANES, is_upper ? words[low] : words[low + apart], apart);
        words[low] = is_upper ? other : words[low];
        words[low + apart] = is_upper ? words[low + apart] : other;
    });
}

template <typename Shape> struct adder {
    static constexpr int COLUMNS = MAX_LATENT_RANK / 2, PARTS = 2, PART_COLUMNS = COLUMNS / PARTS,
                         PIECES = PART_COLUMNS / 8;

    const sparse_params &p;
    sparse_memory<Shape> &shared;
    float sums[PARTS][PIECES][4];

    DEVICE int first_column()
    {
        return thread_now() / GROUP_THREADS * COLUMNS;
    }

    __device__ float *sums_of(int piece, int half)
    {
        return &sums[piece / PIECES][piece % PIECES][2 * half];
    }

    __device__ __forceinline__ void add(unsigned stage, bool is_first)
    {
        float rescale[2];
        unrolled<2>([&](int half) { rescale[half] = shared.notes[stage].rescales[own_head(half)]; });
        if (!is_first && __any_sync(ALL_LANES, rescale[0] != 1 || rescale[1] != 1))
            unrolled<PARTS * PIECES, 4>(
                [&](int piece, int i) { sums_of(piece, i / 2)[i % 2] *= rescale[i / 2]; });
        uint64_t weights = describe_lines(agreed(shared_address(shared.weights[stage])));
        uint64_t values = describe_lines(
            agreed(shared_address(shared.tiles[stage]) + key_tile::offset(0, first_column())), PANEL_BYTES);
        unrolled<PARTS>([&](int part) { pin(sums[part]); });
        group_begin();
        unrolled<KEYS / MMA_SIDE, PARTS>([&](int step, int part) {
            group_mma<true>(sums[part], weights + (step * MMA_SIDE * 2 >> 4),
                            values + (key_tile::offset(step * MMA_SIDE, part * PART_COLUMNS) >> 4));
        });
        group_finish();
        unrolled<PARTS>([&](int part) { pin(sums[part]); });
    }

    __device__ __forceinline__ void rotate_back(const tile_note &note)
    {
        const float2 *angles = note.angles + thread_now() % 4;
        unrolled<LINE_ITEMS / 8, 2>([&](int piece, int half) {
            float *pair = sums_of((COLUMNS - LINE_ITEMS) / 8 + piece, half);
            float2 back = rotated({pair[0], pair[1]}, angles[piece * 4].x, -angles[piece * 4].y);
            pair[0] = back.x, pair[1] = back.y;
        });
    }

    /* With the bits that coding the BF16 result would give. A part is a block. */
    __device__ __forceinline__ void write_codes(const sparse_job &job, const float (&inverses)[2])
    {
        static_assert(PART_COLUMNS == E4M3_BLOCK);
        unrolled<PARTS, 2>([&](int part, int half) {
            float largest = 0;
            unrolled<PIECES, 2>(
                [&](int piece, int i) { largest = fmaxf(largest, fabsf(sums[part][piece][2 * half + i])); });
            float scale =
                coded_rows_scale(unpack_bf16(pack_bf16(warp_max<4>(largest) * inverses[half], 0)).x);
            auto code = [&](int piece) {
                const float *pair = &sums[part][piece][2 * half];
                return code_pair(pack_bf16(pair[0] * inverses[half], pair[1] * inverses[half]), scale);
            };
            int head = job.first_head + own_head(half);
            int column = head * MAX_LATENT_RANK + first_column() + part * PART_COLUMNS;
            e4m3 *codes =
                p.op.coded.codes + (size_t)job.row * p.op.coded.stride + column + thread_now() % 4 * 16;
            unrolled<PIECES / 8>([&](int step) {
                uint32_t words[4];
                unrolled<4>(
                    [&](int i) { words[i] = code(step * 8 + 2 * i) | code(step * 8 + 2 * i + 1) << 16; });
                transpose_in_fours(words);
                if (head < p.op.n_heads)
                    *reinterpret_cast<uint4 *>(codes + step * 64) = {
                        __byte_perm(words[0], words[1], 0x5410), __byte_perm(words[2], words[3], 0x5410),
                        __byte_perm(words[0], words[1], 0x7632), __byte_perm(words[2], words[3], 0x7632)};
            });
            if (head < p.op.n_heads && thread_now() % 4 == 0)
                scale_at(p.op.coded, job.row, column) = scale;
        });
    }

    __device__ __forceinline__ void write(const sparse_job &job, const float (&inverses)[2])
    {
        if (Shape::HAS_WINDOW && job.part_item < 0 && p.op.coded.codes)
            return write_codes(job, inverses);
        int n_heads = p.op.n_heads - job.first_head;
        bf16 *out = job.part_item < 0
                        ? p.op.out + ((size_t)job.row * p.op.n_heads + job.first_head) * MAX_LATENT_RANK
                        : p.parts + (size_t)job.part_item * MAX_LATENT_RANK;
        out += own_head(0) * MAX_LATENT_RANK + first_column() + thread_now() % 4 * 8;
        unrolled<COLUMNS / 32, 2>([&](int step, int half) {
            uint32_t words[4];
            unrolled<4>([&](int i) {
                const float *pair = sums_of(step * 4 + i, half);
                words[i] = pack_bf16(pair[0] * inverses[half], pair[1] * inverses[half]);
            });
            transpose_in_fours(words);
            if (own_head(half) < n_heads)
                *reinterpret_cast<uint4 *>(out + half * 8 * MAX_LATENT_RANK +
                                           step * 32) = {words[0], words[1], words[2], words[3]};
        });
    }

    __device__ __forceinline__ void release(unsigned tile) const
    {
        __syncwarp();
        shared.queue.free(tile);
    }

    __device__ __forceinline__ void run()
    {
        for (unsigned tile = 0;; tile++) {
            unrolled<PARTS * PIECES, 4>([&](int piece, int i) { sums_of(piece, i / 2)[i % 2] = 0; });
            for (bool is_first = true;; is_first = false, tile++) {
                shared.weighed[tile % STAGES].await(tile / STAGES);
                add(tile % STAGES, is_first);
                if (shared.notes[tile % STAGES].ends_job)
                    break;
                release(tile);
            }
            const tile_note &note = shared.notes[tile % STAGES];
            if (Shape::HAS_WINDOW && first_column() > 0)
                rotate_back(note);
            float inverses[] = {note.inverses[own_head(0)], note.inverses[own_head(1)]};
            sparse_job job = note.job;
            bool ends_block = note.ends_block;
            release(tile);
            write(job, inverses);
            if (ends_block)
                return;
        }
    }
};

template <typename Shape>
static __global__ void __launch_bounds__(THREADS, 1) sparse_kernel(const __grid_constant__ sparse_params p)
{
    if constexpr (HAS_WARP_GROUPS) {
        extern __shared__ __align__(1024) char sparse_bytes[];
        auto &shared = *reinterpret_cast<sparse_memory<Shape> *>(sparse_bytes);
        if (threadIdx.x == 0) {
            shared.queue.open();
            unrolled<STAGES>([&](int stage) { shared.weighed[stage].open(GROUP_THREADS); });
            shared.queries_loaded.open();
            publish_to_groups();
        }
        job_list jobs = {p};
        bool has_jobs = jobs.find_more(); /* Positions are older than any kernel nearby. */
        __syncthreads();
        await_inputs();
        if (!has_jobs)
            return;
        int group = warp_index() / 4;
        if (group < 2) {
            use_registers<ADDER_REGISTERS, GROUPS>();
            adder<Shape>{p, shared}.run();
        } else if (group == 2) {
            use_registers<SCORER_REGISTERS, GROUPS>();
            scorer<Shape>{p, shared}.run(jobs);
        } else {
            use_registers<LOADER_REGISTERS, GROUPS>();
            load_keys(jobs, shared);
        }
    }
}

/* The grid is rows by heads, and a thread takes eight channels. */
constexpr int HEAD_THREADS = MAX_LATENT_RANK / 8, JOINED_HEADS = 2;

static __global__ void __launch_bounds__(HEAD_THREADS *JOINED_HEADS)
    join_parts_kernel(const __grid_constant__ sparse_params p)
{
    int row = p.first_row + blockIdx.x, n_parts = count_parts(p, sparse_n_keys(&p.op, row));
    await_inputs();
    for (int head = blockIdx.y * JOINED_HEADS + threadIdx.y; n_parts > 1 && head < p.op.n_heads;
         head += gridDim.y * JOINED_HEADS) {
        float2 stats[MAX_SPARSE_PARTS];
        uint4 parts[MAX_SPARSE_PARTS];
        float peak = NO_PEAK, mass = 0, sums[8] = {};
        unrolled<MAX_SPARSE_PARTS>([&](int part) {
            size_t item = ((size_t)part * p.n_rows + blockIdx.x) * p.op.n_heads + head;
            stats[part] = part < n_parts ? p.stats[item] : float2{NO_PEAK, 0};
            parts[part] = part < n_parts
                              ? reinterpret_cast<const uint4 *>(p.parts)[item * HEAD_THREADS + threadIdx.x]
                              : uint4{};
        });
        unrolled<MAX_SPARSE_PARTS>([&](int part) { peak = fmaxf(peak, stats[part].x); });
        unrolled<MAX_SPARSE_PARTS>([&](int part) {
            float share = stats[part].y * power_of_two(stats[part].x - peak), values[8];
            unpack8(values, parts[part]);
            mass += share;
            unrolled<8>([&](int i) { sums[i] = fmaf(share, values[i], sums[i]); });
        });
        unrolled<8>([&](int i) { sums[i] *= inverse_mass(mass); });
        if (p.op.coded.codes)
            store8_coded(p.op.coded, row, head * MAX_LATENT_RANK + threadIdx.x * 8, pack8(sums));
        else
            store8(p.op.out + ((size_t)row * p.op.n_heads + head) * MAX_LATENT_RANK + threadIdx.x * 8, sums);
    }
}

template <typename Shape> static void launch_jobs(cuda_attention *a, const sparse_params &p)
{
    constexpr int JOIN_BLOCKS = 2048;
    static_assert(sizeof(sparse_memory<Shape>) <= 227 * 1024);
    launch(sparse_kernel<Shape>, MIN(p.max_parts * p.n_rows * p.n_head_tiles, a->n_processors), THREADS,
           sizeof(sparse_memory<Shape>), a->stream, p);
    if (p.max_parts > 1)
        launch(join_parts_kernel,
               dim3(p.n_rows, MIN(CEIL_DIV(p.op.n_heads, JOINED_HEADS), CEIL_DIV(JOIN_BLOCKS, p.n_rows))),
               dim3(HEAD_THREADS, JOINED_HEADS), 0, a->stream, p);
}

/* False unless the cached rows are of this kind. */
template <typename Row> static bool launch_rows(cuda_attention *a, const sparse_attention_op *op)
{
    using shape = sparse_shape<Row>;
    if (!Row::describes(op->cached) || shape::HAS_WINDOW != (op->window > 0) ||
        (op->window ? 2 * op->n_pairs : op->rope_dim) != LINE_ITEMS)
        return false;
    sparse_params p = {};
    cuuint64_t sizes[] = {LINE_ITEMS, (cuuint64_t)op->n_heads, LATENT_PANELS, (cuuint64_t)op->at.n_rows};
    cuuint64_t strides[] = {HEAD_BYTES, LINE_BYTES, op->q_stride * sizeof(bf16)};
    cuuint32_t box[] = {LINE_ITEMS, JOB_HEADS, LATENT_PANELS, 1};
    p.queries = describe_tensor(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 4, op->q, sizes, strides, box);
    p.op = *op;
    p.op.coded = op->at.n_rows > FEW_ROWS ? op->coded : coded_rows{};
    p.n_head_tiles = CEIL_DIV(op->n_heads, JOB_HEADS);
    p.parts = reinterpret_cast<bf16 *>(a->part_sums);
    p.stats = a->part_stats;

    int most_keys = op->chosen || !op->cached.ratio ? op->window + op->max_chosen : INT32_MAX / 2;
    p.part_tiles = PART_TILES * p.n_head_tiles;
    p.max_parts = MIN(CEIL_DIV(MIN(most_keys, a->max_sparse_keys), p.part_tiles * KEYS), MAX_SPARSE_PARTS);
    int n_cut_rows = p.max_parts > 1 ? op->at.n_decode_rows : 0;
    int most_rows = (int)(a->part_capacity / op->n_heads / p.max_parts);
    for (; p.first_row < n_cut_rows; p.first_row += p.n_rows) {
        CHECK(most_rows > 0);
        p.n_rows = MIN(most_rows, n_cut_rows - p.first_row);
        launch_jobs<shape>(a, p);
    }
    p.max_parts = 1;
    p.n_rows = op->at.n_rows - n_cut_rows;
    launch_jobs<shape>(a, p);
    return true;
}

/* The kernels' bits differ, so only a model's sizes choose between them. */
void cuda_sparse_attention(cuda_attention *attention, const sparse_attention_op *op)
{
    constexpr int RANK = MAX_LATENT_RANK;
    CHECK(op->window || !op->coded.codes);
    if (op->at.n_rows == 0)
        return;
    bool launched = device_has_warp_groups() && op->n_heads >= MMA_SIDE &&
                    (launch_rows<fixed_row<RANK - LINE_ITEMS, WINDOW_FP8_GROUP, LINE_ITEMS>>(attention, op) ||
                     launch_rows<fixed_row<0, WINDOW_FP8_GROUP, RANK>>(attention, op) ||
                     launch_rows<fixed_row<RANK, FP8_LATENT_GROUP, LINE_ITEMS>>(attention, op) ||
                     launch_rows<fixed_row<0, FP8_LATENT_GROUP, RANK + LINE_ITEMS>>(attention, op));
    if (!launched)
        cuda_sparse_by_warps(attention, op);
}
