/* Attention of many rows on Hopper, for prompts and images.
 *
 * A block stays on its processor and takes one job after another: 128 rows over a run of keys. One warp group
 * loads. The other two have half of the rows each, and take turns at the tensor cores, so that one weighs its
 * scores while the other multiplies.
 *
 * A Job is made from the launch's parameters and an index. It loads its queries, keys and values with the
 * block's first 128 threads, and says which key is each row's last, and where each row's output goes. */
#pragma once

#include <type_traits>

#include "backend/cuda/attention/tiles.cuh"
#include "backend/cuda/runtime/tensor_copy.cuh"

constexpr int PIPELINE_ROWS = 128, ATTENDING_THREADS = 2 * GROUP_THREADS;
constexpr int ATTENDING_WARPS = ATTENDING_THREADS / WARP,
              PIPELINE_THREADS = GROUP_THREADS + ATTENDING_THREADS;

template <typename Shape> struct pipeline_memory {
    using key_tile = shared_tile<ROUND_UP(Shape::QK, LINE_ITEMS)>;
    using value_tile = shared_tile<ROUND_UP(Shape::V, LINE_ITEMS)>;

    static constexpr int KEY_BYTES = Shape::KEYS * key_tile::ROW_BYTES,
                         VALUE_BYTES = Shape::KEYS * value_tile::ROW_BYTES;
    static constexpr int VALUE_SLOTS = Shape::QK <= 128 ? 3 : 2; /* Values are freed last. */

    char queries[PIPELINE_ROWS * key_tile::ROW_BYTES];
    char keys[2][KEY_BYTES], values[VALUE_SLOTS][VALUE_BYTES];
    char outputs[ATTENDING_WARPS][MMA_SIDE * LINE_BYTES];
    int jobs[2];
    tile_queue<1> query_queue;
    tile_queue<2> job_queue, key_queue;
    tile_queue<VALUE_SLOTS> value_queue;
};

/* Those after each block's first. A launch leaves it at 0, and a GPU's launches are all on one stream. */
static __device__ unsigned n_jobs_taken;

/* A loader takes the block's next job, and tells all the others. */
template <bool LOADS, typename Job, typename Params, typename Memory, typename Visit>
DEVICE void each_job(const Params &p, int n_jobs, Memory &shared, Visit visit)
{
    for (unsigned n = 0;; n++) {
        if constexpr (LOADS) {
            shared.job_queue.await_room(n);
            if (threadIdx.x == 0)
                shared.jobs[n % 2] = n == 0 ? blockIdx.x : gridDim.x + atomicInc(&n_jobs_taken, n_jobs - 1);
            shared.job_queue.filled[n % 2].arrive();
        }
        shared.job_queue.await_tile(n);
        int index = agreed(shared.jobs[n % 2]);
        if constexpr (!LOADS)
            shared.job_queue.free(n);
        if (index >= n_jobs)
            return;
        if (Job job(p, index); job.first_key < job.end_key)
            visit(job);
    }
}

/* BF16 tiles are handed over as they land. FP8 tiles are widened first. */
template <typename Shape, typename Job> struct pipeline_loader {
    pipeline_memory<Shape> &shared;
    unsigned n_jobs = 0, n_tiles = 0;

    __device__ __forceinline__ void load_keys(const Job &job, unsigned tile, int key)
    {
        shared.key_queue.await_room(tile);
        job.load_keys({shared.keys[tile % 2]}, key);
        end_copies(shared.key_queue.filled[tile % 2]);
    }

    __device__ __forceinline__ void load_values(const Job &job, unsigned tile, int key)
    {
        shared.value_queue.await_room(tile);
        job.load_values({shared.values[tile % shared.VALUE_SLOTS]}, key);
        end_copies(shared.value_queue.filled[tile % shared.VALUE_SLOTS]);
    }

    DEVICE void end_copies(arrival &filled)
    {
        if (Shape::FP8)
            copy_commit();
        else
            filled.arrive_after_copies();
    }

    template <int PENDING, bool HAS_VALUES>
    __device__ __forceinline__ void widen(const Job &job, unsigned tile)
    {
        if constexpr (Shape::FP8) {
            copy_wait<PENDING>();
            job.widen(HAS_VALUES ? shared.values[tile % shared.VALUE_SLOTS] : shared.keys[tile % 2],
                      HAS_VALUES);
            (HAS_VALUES ? shared.value_queue.filled[tile % shared.VALUE_SLOTS]
                        : shared.key_queue.filled[tile % 2])
                .arrive();
        }
    }

    /* Keys go a tile ahead of values, in the order of their use. */
    __device__ __forceinline__ void load(const Job &job)
    {
        load_keys(job, n_tiles, job.first_key);
        shared.query_queue.await_room(n_jobs++);
        job.load_queries({shared.queries});
        shared.query_queue.filled[0].arrive_after_copies();
        widen<0, false>(job, n_tiles);
        for (int key = job.first_key; key < job.end_key; key += Shape::KEYS, n_tiles++) {
            bool has_next = key + Shape::KEYS < job.end_key;
            if (has_next)
                load_keys(job, n_tiles + 1, key + Shape::KEYS);
            load_values(job, n_tiles, key);
            if (has_next)
                widen<1, false>(job, n_tiles + 1);
            widen<0, true>(job, n_tiles);
        }
    }
};

/* A warp group's 64 rows. It scores a tile while it adds up the values of the one before. */
template <typename Shape, typename Job> struct pipeline_attender {
    using memory = pipeline_memory<Shape>;
    using key_tile = typename memory::key_tile;
    using value_tile = typename memory::value_tile;
    static constexpr int PARTS = CEIL_DIV(Shape::V, 128), PIECES = Shape::V / PARTS / 8;
    static constexpr int KEY_STEPS = Shape::KEYS / MMA_SIDE, FIRST_TURN = 1;

    memory &shared;
    int warp; /* among those that attend */
    unsigned n_jobs = 0, n_tiles = 0;
    float scores[Shape::KEYS / 8][4], sums[PARTS][PIECES][4];
    uint32_t weights[KEY_STEPS][4];
    float peak[2], mass[2], rescale[2]; /* The mass is that of this lane's keys alone. */

    __device__ int row_of(int half) const
    {
        return warp * MMA_SIDE + half * 8 + lane_row();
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

    __device__ __forceinline__ void start_scoring(unsigned tile)
    {
        uint64_t queries = key_tile{shared.queries}.from_row(warp / 4 * 64).described();
        uint64_t keys = key_tile{shared.keys[tile % 2]}.described();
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

    __device__ __forceinline__ void start_adding(unsigned tile)
    {
        uint64_t values = value_tile{shared.values[tile % shared.VALUE_SLOTS]}.described();
        unrolled<PARTS>([&](int part) { pin(sums[part]); });
        pin(weights);
        group_begin();
        unrolled<KEY_STEPS, PARTS>([&](int step, int part) {
            group_mma<true>(sums[part], weights[step],
                            values + value_tile::described_step(step, part * PIECES / 2));
        });
        group_end_batch();
    }

    __device__ __forceinline__ void finish_adding()
    {
        group_wait();
        unrolled<PARTS>([&](int part) { pin(sums[part]); });
        pin(weights);
        shared.value_queue.free(n_tiles++);
    }

    /* Once the scores are there. They become weights, still in F32. */
    __device__ __forceinline__ void weigh(const Job &job, unsigned tile, int key, int last_common_key)
    {
        pin(scores);
        shared.key_queue.free(tile);
        if (key + Shape::KEYS >= job.end_key)
            shared.query_queue.free(n_jobs++);
        if (key + Shape::KEYS - 1 > last_common_key)
            unrolled<2>([&](int half) { hide_keys(scores, half, job.last_key(row_of(half)) - key); });
        float scale = job.scale();
        unrolled<2>([&](int half) {
            float old = peak[half];
            peak[half] = slack_peak(old, __fmul_rn(warp_max<4>(best_score(scores, half)), scale));
            rescale[half] = power_of_two(old - peak[half]);
            mass[half] = __fmul_rn(mass[half], rescale[half]);
        });
        unrolled<Shape::KEYS / 8, 2>([&](int piece, int half) {
            float *pair = &scores[piece][2 * half];
            unrolled<2>([&](int i) { pair[i] = key_weight(pair[i], scale, peak[half]); });
            mass[half] += pair[0] + pair[1];
        });
        pin(scores);
    }

    /* Its branch also keeps the compiler from moving the wait for products above the weighing. */
    __device__ __forceinline__ void await_keys_after(const Job &job, unsigned tile, int key)
    {
        if (key + Shape::KEYS < job.end_key)
            shared.key_queue.await_tile(tile + 1);
    }

    /* Once the tile before has been added. A row whose peak stays is multiplied by exactly 1. */
    __device__ __forceinline__ void take_weights()
    {
        if (__any_sync(ALL_LANES, rescale[0] != 1 || rescale[1] != 1))
            unrolled<PARTS * PIECES, 4>(
                [&](int piece, int i) { sums_of(piece, i / 2)[i % 2] *= rescale[i / 2]; });
        unrolled<KEY_STEPS, 4>([&](int step, int i) {
            const float *pair = &scores[2 * step + i / 2][i % 2 * 2];
            weights[step][i] = pack_bf16(pair[0], pair[1]);
        });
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
        shared_tile<LINE_ITEMS> lines = {shared.outputs[warp]};
        int row = threadIdx.x % WARP / 8, column = threadIdx.x % 8 * 8;
        float inverse[2];
        bf16 *outputs[4];
        unrolled<2>([&](int half) { inverse[half] = inverse_mass(warp_sum<4>(mass[half])); });
        unrolled<4>([&](int i) { outputs[i] = job.output_of(warp * MMA_SIDE + 4 * i + row); });
        unrolled<CEIL_DIV(Shape::V, LINE_ITEMS)>([&](int line) {
            __syncwarp();
            unrolled<8, 2>([&](int piece, int half) {
                if (line * 8 + piece >= PARTS * PIECES)
                    return;
                const float *pair = sums_of(line * 8 + piece, half);
                *reinterpret_cast<uint32_t *>(lines.at(half * 8 + lane_row(), piece * 8 + lane_column())) =
                    output_pair(pair[0], pair[1], inverse[half]);
            });
            __syncwarp();
            unrolled<4>([&](int i) {
                if (outputs[i] && line * LINE_ITEMS + column < job.output_width())
                    *reinterpret_cast<uint4 *>(outputs[i] + line * LINE_ITEMS + column) =
                        *reinterpret_cast<uint4 *>(lines.at(4 * i + row, column));
            });
        });
    }

    __device__ __forceinline__ void attend(const Job &job)
    {
        unrolled<2>([&](int half) { peak[half] = NO_PEAK, mass[half] = 0; });
        unrolled<PARTS * PIECES, 4>([&](int piece, int i) { sums_of(piece, i / 2)[i % 2] = 0; });
        if constexpr (Shape::LATENT)
            if (job.resumes())
                carry<false>(job);
        int last_common_key = job.last_key(0);
        shared.key_queue.await_tile(n_tiles);
        shared.query_queue.await_tile(n_jobs);
        publish_to_groups();
        take_turn();
        start_scoring(n_tiles);
        end_turn();
        group_wait();
        weigh(job, n_tiles, job.first_key, last_common_key);
        await_keys_after(job, n_tiles, job.first_key);
        take_weights();
        for (int key = job.first_key + Shape::KEYS; key < job.end_key; key += Shape::KEYS) {
            shared.value_queue.await_tile(n_tiles);
            publish_to_groups();
            take_turn();
            start_scoring(n_tiles + 1);
            start_adding(n_tiles);
            end_turn();
            group_wait<1>();
            weigh(job, n_tiles + 1, key, last_common_key);
            await_keys_after(job, n_tiles + 1, key);
            finish_adding();
            take_weights();
        }
        shared.value_queue.await_tile(n_tiles);
        publish_to_groups();
        start_adding(n_tiles);
        finish_adding();
        if constexpr (Shape::LATENT)
            if (job.pauses())
                return carry<true>(job);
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
        }
        __syncthreads();
        await_inputs();
        int warp = warp_index() - GROUP_THREADS / WARP;
        if (warp < 0) {
            use_registers<72>();
            pipeline_loader<Shape, Job> loader = {shared};
            each_job<true, Job>(p, n_jobs, shared, [&](const Job &job) { loader.load(job); });
            copy_commit();
            copy_wait<0>();
        } else {
            use_registers<216>();
            pipeline_attender<Shape, Job> attender = {shared, warp};
            if (warp >= 4)
                attender.end_turn();
            each_job<false, Job>(p, n_jobs, shared, [&](const Job &job) { attender.attend(job); });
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
