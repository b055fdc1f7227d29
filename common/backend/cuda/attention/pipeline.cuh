/* Attention of many rows on Hopper, for prompts and images (as in FlashAttention-3).
 *
 * A block stays on its processor and takes one job after another: 128 rows over a run of keys. One warp group
 * loads. The other two have half of the rows each, and take turns at the tensor cores, so that one weighs its
 * scores while the other multiplies.
 * The sums of a head wider than 256 do not fit one group's registers. A job then has 64 rows, which both
 * groups score, and each adds up half of the columns.
 *
 * A Job is made from the launch's parameters and an index. It loads its queries, keys and values with the
 * block's first 128 threads, says which key is each row's last, and stores the rows' outputs. A job
 * of PAGED shape gives the tiles that `is_whole` to the copy engine (TMA). One whose shape HAS_SPANS covers a
 * span, as in spans.cuh. */
#pragma once

#include "backend/cuda/attention/outputs.cuh"
#include "backend/cuda/attention/spans.cuh"
#include "backend/cuda/runtime/tensor_copy.cuh"

constexpr int PIPELINE_ROWS = 128, ATTENDING_THREADS = 2 * GROUP_THREADS;
constexpr int ATTENDING_WARPS = ATTENDING_THREADS / WARP,
              PIPELINE_THREADS = GROUP_THREADS + ATTENDING_THREADS;

static_assert(ATTENDING_WARPS == span_slots::WARPS);

template <typename Shape> struct pipeline_memory {
    using key_tile = shared_tile<ROUND_UP(Shape::QK, LINE_ITEMS)>;
    using value_tile = shared_tile<ROUND_UP(Shape::V, LINE_ITEMS)>;

    static constexpr int COLUMN_SHARES = Shape::V > 256 ? 2 : 1, ROWS = PIPELINE_ROWS / COLUMN_SHARES;
    static constexpr int KEY_BYTES = Shape::KEYS * key_tile::ROW_BYTES,
                         VALUE_BYTES = Shape::KEYS * value_tile::ROW_BYTES;

    /* Narrow heads leave room for one more tile. Prompts make many short jobs, which it lets overlap. */
    static constexpr bool OVERLAPS_JOBS = Shape::QK <= 128 && Shape::PAGED;
    static constexpr int QUERY_SLOTS = OVERLAPS_JOBS ? 2 : 1;
    static constexpr int VALUE_SLOTS = Shape::QK <= 128 && !Shape::PAGED ? 3 : 2;

    char queries[QUERY_SLOTS][ROWS * key_tile::ROW_BYTES];
    char keys[2][KEY_BYTES], values[VALUE_SLOTS][VALUE_BYTES];
    char outputs[ATTENDING_WARPS][MMA_SIDE * LINE_BYTES];
    int jobs[2];
    tile_queue<QUERY_SLOTS> query_queue;
    tile_queue<2> job_queue, key_queue;
    tile_queue<VALUE_SLOTS> value_queue;
};

/* Those after the ones that are dealt. A launch leaves it at 0, and a GPU's launches are all on one stream.
 */
static __device__ unsigned n_jobs_taken;

/* Tiles are handed over as they land. */
template <typename Shape, typename Job> struct pipeline_loader {
    pipeline_memory<Shape> &shared;
    int n_all_jobs;
    int n_dealt = gridDim.x; /* by block number */
    unsigned n_jobs = 0, n_tiles = 0, n_indices = 0;
    int next_index = blockIdx.x; /* in thread 0 */

    __device__ void ask_for_job()
    {
        if (threadIdx.x == 0)
            next_index = n_dealt + atomicInc(&n_jobs_taken, n_all_jobs - n_dealt + gridDim.x - 1);
    }

    __device__ void ask_for_job_after(const Job &job)
    {
        if constexpr (Shape::HAS_SPANS)
            if (job.keeps_block()) {
                next_index -= LAP_STEP;
                return;
            }
        ask_for_job();
    }

    /* Tells all the block's threads. */
    __device__ int share_job()
    {
        unsigned n = n_indices++;
        shared.job_queue.await_room(n);
        if (threadIdx.x == 0)
            shared.jobs[n % 2] = next_index;
        shared.job_queue.filled[n % 2].arrive();
        shared.job_queue.await_tile(n);
        return agreed(shared.jobs[n % 2]);
    }

    template <bool VALUES, typename Queue>
    __device__ __forceinline__ void load_tile(const Job &job, Queue &queue, unsigned tile, int key, int place)
    {
        int slot = tile % COUNT_OF(queue.filled);
        char *to = VALUES ? shared.values[slot] : shared.keys[slot];
        queue.await_room(tile);
        if constexpr (Shape::PAGED)
            if (job.is_whole(key))
                return job.template copy_whole<VALUES>(queue.filled[slot], to, key, place);
        if constexpr (VALUES)
            job.load_values({to}, key);
        else
            job.load_keys({to}, key);
        queue.filled[slot].arrive_after_copies();
    }

    __device__ __forceinline__ void load_queries(const Job &job)
    {
        shared.query_queue.await_room(n_jobs);
        job.load_queries({shared.queries[n_jobs % shared.QUERY_SLOTS]});
        shared.query_queue.filled[n_jobs++ % shared.QUERY_SLOTS].arrive_after_copies();
    }

    DEVICE int place_of(const Job &job, int key)
    {
        if constexpr (Shape::PAGED)
            return job.place_of(key);
        return 0;
    }

    /* Keys go a tile ahead of values, in the order of their use. Pages are looked up before the waits.
     * Returns the next job's index. */
    template <typename Params> __device__ __forceinline__ int load(const Params &p, const Job &job)
    {
        constexpr bool OVERLAPS_JOBS = pipeline_memory<Shape>::OVERLAPS_JOBS;
        int place = place_of(job, job.first_key), index = 0;
        if (job.first_key + Shape::KEYS >= job.end_key)
            ask_for_job_after(job);
        load_tile<false>(job, shared.key_queue, n_tiles, job.first_key, place);
        if (!OVERLAPS_JOBS || n_jobs == 0)
            load_queries(job);
        for (int key = job.first_key; key < job.end_key; key += Shape::KEYS, n_tiles++) {
            int next_key = key + Shape::KEYS, next_place = place_of(job, next_key);
            if (next_key < job.end_key) {
                if (next_key + Shape::KEYS >= job.end_key)
                    ask_for_job_after(job);
                load_tile<false>(job, shared.key_queue, n_tiles + 1, next_key, next_place);
            } else if (OVERLAPS_JOBS && (index = share_job()) < n_all_jobs) {
                load_queries(Job(p, index));
            }
            load_tile<true>(job, shared.value_queue, n_tiles, key, place);
            place = next_place;
        }
        return OVERLAPS_JOBS ? index : share_job();
    }

    template <typename Params> __device__ __forceinline__ void run(const Params &p)
    {
        if constexpr (Shape::HAS_SPANS)
            if (p.spreads) { /* Jobs then wait for earlier ones, which no block that is yet to start may hold.
                              */
                n_dealt = 0;
                ask_for_job();
            }
        for (int index = share_job(); index < n_all_jobs;)
            if (Job job(p, index); job.first_key < job.end_key) {
                index = load(p, job);
            } else {
                ask_for_job();
                index = share_job();
            }
    }
};

/* The inverse of `load_tiles`. */
DEVICE void store_tiles(uint32_t row, const uint32_t (&from)[4])
{
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(from[0]),
                 "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
}

/* A row's peak moves only when one lane's weights of a tile add up to more than this. */
constexpr float MAX_TILE_MASS = 0x1p13f;

/* A warp group's 64 rows. In each turn it scores a tile and adds up the values of the one before. */
template <typename Shape, typename Job> struct pipeline_attender {
    using memory = pipeline_memory<Shape>;
    using key_tile = typename memory::key_tile;
    using value_tile = typename memory::value_tile;
    static constexpr int COLUMNS = Shape::V / memory::COLUMN_SHARES;
    static constexpr int PARTS = CEIL_DIV(COLUMNS, 128), PIECES = COLUMNS / PARTS / 8;
    static constexpr int KEY_STEPS = Shape::KEYS / MMA_SIDE, FIRST_TURN = 1;
    static constexpr bool OVERLAPS_JOBS = memory::OVERLAPS_JOBS;
    static constexpr bool SHARES_ROWS = memory::COLUMN_SHARES > 1, GROUPED = Shape::PAGED && !Shape::LATENT;
    static_assert(!OVERLAPS_JOBS || !Shape::LATENT, "the next job must have keys");

    memory &shared;
    int warp; /* among those that attend */
    unsigned n_jobs = 0, n_scored = 0, n_added = 0, n_indices = 0;
    float scores[Shape::KEYS / 8][4], sums[PARTS][PIECES][4];
    uint32_t weights[KEY_STEPS][4];
    float peak[2], mass[2]; /* The mass is that of this lane's keys alone. */

    __device__ int first_row() const
    {
        return (SHARES_ROWS ? warp % 4 : warp) * MMA_SIDE;
    }

    __device__ int row_of(int half) const
    {
        return first_row() + half * 8 + lane_row();
    }

    __device__ float *sums_of(int piece, int half)
    {
        return &sums[piece / PIECES][piece % PIECES][2 * half];
    }

    __device__ void take_turn() const
    {
        meet(FIRST_TURN + warp / 4, ATTENDING_THREADS);
    }

    __device__ void end_turn() const
    {
        arrive(FIRST_TURN + 1 - warp / 4, ATTENDING_THREADS);
    }

    __device__ __forceinline__ void start_scoring(uint64_t queries, uint64_t keys)
    {
        pin(scores);
        group_begin();
        unrolled<Shape::QK / MMA_SIDE>([&](int i) {
            int step = key_tile::described_step(0, i);
            if (i == 0)
                group_mma<false, false>(scores, queries, keys);
            else
                group_mma(scores, queries + step, keys + step);
        });
        group_end_batch();
    }

    __device__ __forceinline__ void start_adding(uint64_t values)
    {
        unrolled<PARTS>([&](int part) { pin(sums[part]); });
        pin(weights);
        group_begin();
        unrolled<KEY_STEPS, PARTS>([&](int step, int part) {
            group_mma<true>(sums[part], weights[step],
                            values + value_tile::described_step(step, part * PIECES / 2));
        });
        group_end_batch();
    }

    /* What threads have copied must be published. What the copy engine has brought need not be. */
    template <bool SCORES, bool ADDS> __device__ __forceinline__ void multiply(bool publishes = true)
    {
        if constexpr (SCORES)
            shared.key_queue.await_tile(n_scored);
        if constexpr (ADDS)
            shared.value_queue.await_tile(n_added);
        if (publishes)
            publish_to_groups();
        /* Unless the compiler knows that these are uniform, it spends the turn on moving descriptors. */
        unsigned job = agreed(n_jobs), scored = agreed(n_scored), added = agreed(n_added);
        uint64_t queries = key_tile{shared.queries[job % shared.QUERY_SLOTS]}
                               .from_row(SHARES_ROWS ? 0 : agreed(warp) / 4 * 64)
                               .described();
        uint64_t keys = key_tile{shared.keys[scored % 2]}.described();
        uint64_t values = value_tile{shared.values[added % shared.VALUE_SLOTS]}.described();
        if constexpr (SHARES_ROWS)
            values += agreed(warp) / 4 * value_tile::described_step(0, COLUMNS / MMA_SIDE);
        take_turn();
        if constexpr (SCORES)
            start_scoring(queries, keys);
        if constexpr (ADDS)
            start_adding(values);
        end_turn();
        if constexpr (SCORES) {
            group_wait<ADDS>();
            pin(scores);
            shared.key_queue.free(n_scored++);
        }
        if constexpr (ADDS) {
            group_wait();
            unrolled<PARTS>([&](int part) { pin(sums[part]); });
            pin(weights);
            shared.value_queue.free(n_added++);
        }
    }

    __device__ float best_of(int half, float scale) const
    {
        return fmaxf(peak[half], __fmul_rn(warp_max<4>(best_score(scores, half)), scale));
    }

    /* A row whose peak stays is multiplied by exactly 1, so it cannot tell whether its neighbours' moved. */
    __device__ __forceinline__ void raise_peaks(const float (&tile_mass)[2], float scale)
    {
        unrolled<2>([&](int half) {
            float old = peak[half], best = best_of(half, scale);
            peak[half] = warp_max<4>(tile_mass[half]) > MAX_TILE_MASS ? best : old;
            float rescale = power_of_two(old - peak[half]);
            mass[half] *= rescale;
            unrolled<PARTS * PIECES, 2>([&](int piece, int i) { sums_of(piece, half)[i] *= rescale; });
        });
    }

    /* Peaks seldom move, so no time goes on the largest score until the weights turn out too large. */
    __device__ __forceinline__ void weigh(float scale)
    {
        float tile_mass[2] = {};
#pragma unroll 1
        for (bool raised = false;; raised = true) {
            unrolled<KEY_STEPS, 4>([&](int step, int i) {
                const float *pair = &scores[2 * step + i / 2][i % 2 * 2];
                float low = key_weight(pair[0], scale, peak[i % 2]),
                      high = key_weight(pair[1], scale, peak[i % 2]);
                tile_mass[i % 2] = step == 0 && i < 2 ? low + high : tile_mass[i % 2] + (low + high);
                weights[step][i] = pack_bf16(low, high);
            });
            pin(weights);
            if (raised || !__any_sync(ALL_LANES, fmaxf(tile_mass[0], tile_mass[1]) > MAX_TILE_MASS))
                break;
            raise_peaks(tile_mass, scale);
        }
        unrolled<2>([&](int half) { mass[half] += tile_mass[half]; });
    }

    template <bool STORES> __device__ __forceinline__ void carry(const Job &job)
    {
        unrolled<2>([&](int half) {
            job.template carry<STORES>(row_of(half), peak[half], mass[half],
                                       [&](int piece) { return sums_of(piece, half); });
        });
    }

    /* Rows pass through shared memory, so that they leave in whole lines. */
    __device__ __forceinline__ void write(const Job &job)
    {
        constexpr int LINES = CEIL_DIV(PIECES, 8);
        shared_tile<LINE_ITEMS> staging = {shared.outputs[warp]};
        int row = threadIdx.x % WARP / LINE_LANES, column = threadIdx.x % LINE_LANES * 8;
        float inverse[2];
        unrolled<2>([&](int half) {
            float total = warp_sum<4>(mass[half]);
            if constexpr (GROUPED)
                total += job.sink_mass(row_of(half), peak[half]);
            inverse[half] = __fdividef(1, total);
        });
        unrolled<PARTS>([&](int part) {
            output_lines<4, LINES> lines = {(SHARES_ROWS ? warp / 4 * COLUMNS : 0) + part * PIECES * 8 +
                                            column};
            unrolled<LINES>([&](int line) {
                __syncwarp();
                unrolled<4>([&](int step) {
                    uint32_t pairs[4];
                    unrolled<4>([&](int i) {
                        const float *pair =
                            &sums[part][MIN(line * 8 + 2 * step + i / 2, PIECES - 1)][i % 2 * 2];
                        pairs[i] =
                            pack_bf16(fmaf(pair[0], inverse[i % 2], 0), fmaf(pair[1], inverse[i % 2], 0));
                    });
                    if (line * 8 + 2 * step < PIECES)
                        store_tiles(staging.step(staging.left(0), 0, step), pairs);
                });
                __syncwarp();
                unrolled<4>([&](int i) {
                    lines.bits[i][line] = *reinterpret_cast<uint4 *>(staging.at(4 * i + row, column));
                });
            });
            job.store(first_row() + row, lines);
        });
    }

    /* A row's peak starts at the best score of the tile in which its window starts, whichever job has it. */
    __device__ __forceinline__ void open_windows(const int (&last_keys)[2], int window, int key, float scale)
    {
        unrolled<2>([&](int half) {
            int first = window_start(window, last_keys[half]) - key;
            hide_passed_keys(scores, half, first);
            float best = best_of(half, scale);
            peak[half] = first >= 0 ? best : peak[half];
        });
    }

    /* From the scores of the job's first tile to the weights of its last. */
    __device__ __forceinline__ void attend(const Job &job)
    {
        unrolled<2>([&](int half) { peak[half] = NO_PEAK, mass[half] = 0; });
        unrolled<PARTS * PIECES, 4>([&](int piece, int i) { sums_of(piece, i / 2)[i % 2] = 0; });
        if constexpr (Shape::LATENT)
            if (job.resumes())
                carry<false>(job);
        int last_common_key = job.last_key(0),
            last_keys[2] = {job.last_key(row_of(0)), job.last_key(row_of(1))};
        float scale = job.scale();
        int window = 0;
        if constexpr (GROUPED)
            window = job.window();
        for (int key = job.first_key;;) {
            bool is_last = key + Shape::KEYS >= job.end_key;
            if (is_last)
                shared.query_queue.free(n_jobs++);
            if (key + Shape::KEYS - 1 > last_common_key)
                unrolled<2>([&](int half) { hide_keys(scores, half, last_keys[half] - key); });
            if (window && key <= window_start(window, job.end_key - 1))
                open_windows(last_keys, window, key, scale);
            else if ((Shape::HAS_SPANS ? key & (SPAN_KEYS - 1) : key) == 0)
                unrolled<2>([&](int half) { peak[half] = best_of(half, scale); });
            weigh(scale);
            if (is_last)
                return;
            key += Shape::KEYS;
            if constexpr (Shape::PAGED)
                multiply<true, true>(!job.is_whole(key) || !job.is_whole(key - Shape::KEYS));
            else
                multiply<true, true>();
        }
    }

    __device__ int peek_job()
    {
        shared.job_queue.await_tile(n_indices);
        return agreed(shared.jobs[n_indices % 2]);
    }

    __device__ int next_job()
    {
        int index = peek_job();
        shared.job_queue.free(n_indices++);
        return index;
    }

    template <bool ADDS> __device__ __forceinline__ void score_first_tile()
    {
        shared.query_queue.await_tile(n_jobs);
        multiply<true, ADDS>();
    }

    /* Where jobs overlap, one turn ends a job and begins the next. */
    template <typename Params> __device__ __forceinline__ void run(const Params &p, int n_all_jobs)
    {
        if (OVERLAPS_JOBS && peek_job() < n_all_jobs)
            score_first_tile<false>();
        for (int index; (index = next_job()) < n_all_jobs;) {
            Job job(p, index);
            if (Shape::LATENT && job.first_key >= job.end_key)
                continue;
            if constexpr (!OVERLAPS_JOBS)
                score_first_tile<false>();
            attend(job);
            if (OVERLAPS_JOBS && peek_job() < n_all_jobs)
                score_first_tile<true>();
            else
                multiply<false, true>();
            finish(job);
        }
    }

    __device__ __forceinline__ void finish(const Job &job)
    {
        if constexpr (Shape::LATENT)
            if (job.pauses())
                return carry<true>(job);
        if constexpr (Shape::HAS_SPANS) {
            span_relay relay = job.relay();
            relay.fold(warp, peak, mass, sums);
            if (relay.goes_on)
                return;
        }
        write(job);
    }
};

template <typename Shape, typename Job, typename Params>
static __global__ void __launch_bounds__(PIPELINE_THREADS, 1)
    pipeline_kernel(const __grid_constant__ Params p, int n_jobs)
{
    if constexpr (HAS_WARP_GROUPS) {
        extern __shared__ __align__(1024) char pipeline_bytes[];
        auto &shared = *reinterpret_cast<pipeline_memory<Shape> *>(pipeline_bytes);
        if (threadIdx.x == 0) {
            shared.job_queue.open();
            shared.query_queue.open();
            shared.key_queue.open();
            shared.value_queue.open();
            publish_to_groups();
        }
        __syncthreads();
        await_inputs();
        int warp = warp_index() - GROUP_THREADS / WARP;
        if (warp < 0) {
            use_registers<Shape::HAS_SPANS ? 56 : 72>();
            pipeline_loader<Shape, Job> loader = {shared, n_jobs};
            loader.run(p);
            copy_commit();
            copy_wait<0>();
        } else {
            use_registers<Shape::HAS_SPANS ? 224 : 216>();
            pipeline_attender<Shape, Job> attender = {shared, warp};
            if (warp >= 4)
                attender.end_turn();
            attender.run(p, n_jobs);
            if (warp < 4)
                attender.take_turn();
        }
    }
}

template <typename Shape, typename Job, typename Params>
static void launch_pipeline(const Params &p, int n_jobs, cudaStream_t stream)
{
    static_assert(sizeof(pipeline_memory<Shape>) <= 227 * 1024);
    launch(pipeline_kernel<Shape, Job, Params>, MIN(n_jobs, cuda_attribute(cudaDevAttrMultiProcessorCount)),
           PIPELINE_THREADS, sizeof(pipeline_memory<Shape>), stream, p, n_jobs);
}
