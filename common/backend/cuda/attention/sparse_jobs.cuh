/* How sparse.cu shares out its work, and how its loader brings tiles of 64 keys into shared memory. */
#pragma once

#include "backend/cuda/attention/latent_rows.cuh"

constexpr int JOB_HEADS = 64, STAGES = 2;

struct sparse_params {
    CUtensorMap queries;
    sparse_attention_op op;
    int first_row, n_rows, n_head_tiles;
    int part_tiles, max_parts; /* A generated row with more tiles is cut up, so that a lone one is quick. */
    bf16 *parts;   /* [max_parts, n_rows, n_heads, MAX_LATENT_RANK], each divided by its own mass */
    float2 *stats; /* [max_parts, n_rows, n_heads] */
};

/* It depends on the row alone. */
DEVICE int count_parts(const sparse_params &p, int n_keys)
{
    return min(max(CEIL_DIV(n_keys, p.part_tiles * KEYS), 1), p.max_parts);
}

/* A tile of one row's heads, over one part of its keys. A padding row's has one tile, of no keys. */
struct sparse_job {
    int row = -1, first_head, first_key, end_key;
    int part_item; /* of its first head, among the parts; -1 if it has all the row's keys */

    __device__ bool exists() const
    {
        return row >= 0;
    }

    DEVICE sparse_job numbered(const sparse_params &p, unsigned index)
    {
        unsigned place = index / p.n_head_tiles, part = place / p.n_rows;
        int row = p.first_row + place % p.n_rows, first_head = index % p.n_head_tiles * JOB_HEADS;
        unsigned n_keys = sparse_n_keys(&p.op, row), n_parts = count_parts(p, n_keys);
        unsigned n_tiles = CEIL_DIV(n_keys, KEYS), end = (part + 1) * n_tiles / n_parts * KEYS;
        return {part < n_parts ? row : -1, first_head, (int)(part * n_tiles / n_parts * KEYS),
                (int)min(end, n_keys), n_parts > 1 ? (int)place * p.op.n_heads + first_head : -1};
    }
};

/* Blocks take the jobs in turn, and skip the parts that a row lacks. Working one out is a long chain of
 * divisions, so a warp's lanes do that for 32 at once. */
struct job_list {
    const sparse_params &p;
    unsigned next_index = blockIdx.x;
    sparse_job own = {};

    __device__ __forceinline__ uint32_t find_more()
    {
        uint32_t waiting;
        while (!(waiting = __ballot_sync(ALL_LANES, own.exists())) &&
               next_index < p.max_parts * p.n_rows * p.n_head_tiles) {
            own = sparse_job::numbered(p, next_index + thread_now() % WARP * gridDim.x);
            next_index += WARP * gridDim.x;
        }
        return waiting;
    }

    __device__ __forceinline__ sparse_job take()
    {
        unsigned lane = __ffs(find_more()) - 1; /* If there are no more, any lane says so. */
        auto of_lane = [&](int value) { return __shfl_sync(ALL_LANES, value, lane); };
        sparse_job job = {of_lane(own.row), of_lane(own.first_head), of_lane(own.first_key),
                          of_lane(own.end_key), of_lane(own.part_item)};
        own.row = thread_now() % WARP == lane ? -1 : own.row;
        return job;
    }
};

/* Walks over a block's tiles. A warp has 16 keys of each, and its lanes look up those of two tiles at once.
 */
struct key_walk {
    static constexpr int WARP_KEYS = 16;

    job_list &jobs;
    int cold_bytes;      /* of each row, to be asked for early; a prompt's are in the L2 cache already */
    sparse_job job = {}; /* `first_key` moves on */
    const char *looked_up = nullptr;
    int first_lane = 0;

    DEVICE int first_line()
    {
        return thread_now() % GROUP_THREADS / WARP * WARP_KEYS;
    }

    /* One of this warp's keys, or NULL past the end. */
    __device__ const char *address_of(int key) const
    {
        return address_in_lane(looked_up, first_lane + key);
    }

    __device__ __forceinline__ void advance()
    {
        job.first_key += KEYS;
        first_lane += WARP_KEYS;
        if (job.first_key >= job.end_key) {
            job = jobs.take();
            first_lane = WARP;
        }
        if (first_lane < WARP)
            return;
        int lane = thread_now() % WARP;
        int key = job.first_key + lane / WARP_KEYS * KEYS + first_line() + lane % WARP_KEYS;
        looked_up = job.exists() && key < job.end_key ? sparse_key(&jobs.p.op, job.row, key) : nullptr;
        first_lane = 0;
        for (int at = 0; looked_up && at < cold_bytes; at += LINE_BYTES)
            prefetch_line(looked_up + at);
    }
};

/* A feed `begin`s with the first tile. Each `fill` then stores one, and begins with the next.
 *
 * Rows of BF16 go straight to their places. Eight lanes take a line. */
template <typename Row> struct plain_feed {
    static constexpr int TURNS = key_walk::WARP_KEYS / 4;

    const char *rows[TURNS];

    __device__ __forceinline__ void begin(const key_walk &walk)
    {
        unrolled<TURNS>([&](int turn) { rows[turn] = walk.address_of(turn * 4 + thread_now() % WARP / 8); });
    }

    __device__ __forceinline__ void fill(char *tile, arrival &filled, const key_walk &next)
    {
        unsigned lane = thread_now() % WARP, first = key_walk::first_line() + lane / 8;
        unrolled<TURNS>([&](int turn) {
            uint32_t to = shared_address(tile) + piece_offset(first + turn * 4, lane % 8);
            unrolled<Row::N_PLAIN / LINE_ITEMS>([&](int panel) {
                copy_async(to + panel * PANEL_BYTES, rows[turn] + lane % 8 * 16 + panel * LINE_BYTES,
                           rows[turn]);
            });
        });
        filled.arrive_after_copies();
        begin(next);
    }
};

/* Codes wait in registers, which serve as a third stage, and widen on their way to the tile. Four lanes take
 * a line. */
template <typename Row> struct coded_feed {
    static constexpr int TURNS = key_walk::WARP_KEYS / 8, PANELS = Row::N_CODED / LINE_ITEMS;
    static_assert(Row::N_PLAIN == LINE_ITEMS && Row::N_CODED / Row::GROUP <= 8 && TURNS == 2);

    const char *rows[TURNS];
    uint4 codes[TURNS][PANELS];
    uint2 scales[TURNS]; /* the lane's two of the row's */

    /* Past the L1 cache, which is left to the page tables. */
    __device__ __forceinline__ void load(const key_walk &walk, int turn)
    {
        unsigned lane = thread_now() % WARP;
        const char *row = rows[turn] = walk.address_of(turn * 8 + lane / 4);
        scales[turn] = {}; /* which make zeros of any codes */
        if (!row)
            return;
        scales[turn] = __ldcg(reinterpret_cast<const uint2 *>(row + Row::N_CODED +
                                                              lane % 4 * 8 % (Row::PLAIN_AT - Row::N_CODED)));
        unrolled<PANELS>([&](int panel) {
            codes[turn][panel] = __ldcg(reinterpret_cast<const uint4 *>(row + lane % 4 * 16 + panel * 64));
        });
    }

    __device__ __forceinline__ void begin(const key_walk &walk)
    {
        load(walk, 0);
        load(walk, 1);
    }

    DEVICE char *place(char *tile, int turn, int piece, int panel)
    {
        return tile + piece_offset(key_walk::first_line() + thread_now() % WARP / 4, piece) +
               turn * 8 * LINE_BYTES + panel * PANEL_BYTES;
    }

    __device__ __forceinline__ void widen(char *tile, int turn) const
    {
        unsigned piece = thread_now() % 4 * 2;
        char *first = place(tile, turn, piece, 0), *second = place(tile, turn, piece + 1, 0);
        uint32_t own_scales = __byte_perm(scales[turn].x, scales[turn].y, 0x7632), all_scales[4];
        unrolled<CEIL_DIV(Row::N_CODED / Row::GROUP, 2)>(
            [&](int i) { all_scales[i] = __shfl_sync(ALL_LANES, own_scales, i, 4); });
        unrolled<PANELS>([&](int panel) {
            int group = panel * LINE_ITEMS / Row::GROUP;
            uint32_t scale = __byte_perm(all_scales[group / 2], 0, group % 2 ? 0x3232 : 0x1010);
            uint4 own = codes[turn][panel];
            *reinterpret_cast<uint4 *>(first + panel * PANEL_BYTES) = decode_eight(own.x, own.y, scale);
            *reinterpret_cast<uint4 *>(second + panel * PANEL_BYTES) = decode_eight(own.z, own.w, scale);
        });
    }

    __device__ __forceinline__ void fill(char *tile, arrival &filled, const key_walk &next)
    {
        unrolled<TURNS, 2>([&](int turn, int half) {
            int piece = half * 4 + thread_now() % 4;
            copy_async(shared_address(place(tile, turn, piece, PANELS)),
                       rows[turn] + Row::PLAIN_AT + piece * 16, rows[turn]);
        });
        copy_commit();
        widen(tile, 0);
        load(next, 0);
        __syncwarp(); /* or the compiler puts those loads off */
        widen(tile, 1);
        copy_wait<0>();
        filled.arrive();
        load(next, 1);
    }
};
