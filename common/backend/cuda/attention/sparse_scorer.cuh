/* The warp group of sparse.cu that prepares queries, scores keys and keeps the online softmax. */
#pragma once

#include "backend/cuda/attention/sparse_memory.cuh"

constexpr int LINE_STEPS = LINE_ITEMS / MMA_SIDE;
enum { QUERIES_READ = 1 }; /* a barrier */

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
            prefetch_bytes(first_query(job), count_heads(job) * HEAD_BYTES);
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
