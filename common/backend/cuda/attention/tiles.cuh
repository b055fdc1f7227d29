/* What the attention kernels share: their scratch memory, swizzled tiles and the arithmetic of softmax.
 *
 * A row's running softmax is a `peak` (a scaled score, in base 2), a `mass` (the sum of 2^(score - peak)) and
 * `sums` (of values, with the same weights). A masked key scores -inf, so it weighs exactly 0 and moves no
 * peak: keys that a row cannot see leave its bits alone, however many of them its block walks over.
 * The one exception is a value that its own sequence wrote as NaN or infinity at a slightly later position:
 * tensor cores multiply that by the weight of 0. */
#pragma once

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/runtime/warp_groups.cuh"

constexpr int N_PLANS = 2; /* for layers without a window, and with one */

struct cuda_attention {
    cudaStream_t stream;
    int n_processors, processor_shared_bytes;

    /* Decode: the states of splits that wait to be merged, and how many each group has. */
    float *part_sums;
    float2 *part_stats;
    int *n_parts;
    unsigned *n_arrived;  /* GQA: [groups, KV heads, tiles of rows], which a launch leaves at 0 */
    size_t part_capacity; /* in heads of rows */
    struct cached_plan *plans;
    int part_width, max_decode_rows, max_sparse_keys;

    /* Prefill: a round's keys and values in BF16, and the states of MLA's rows whose keys span rounds. */
    bf16 *latents; /* what MLA expands */
    bf16 *expanded;
    float *carry;
    size_t expanded_capacity, carry_capacity; /* in heads of keys, and in heads of rows */
    int expanded_head_width;
    float4 *span_states; /* as in spans.cuh */
    int *n_spans_folded;
};

/* Each takes its operations' scratch memory. */
cudaError_t cuda_decode_reserve(cuda_attention *attention, const backend_limits *limits);
cudaError_t cuda_grouped_reserve(cuda_attention *attention, const backend_limits *limits);
cudaError_t cuda_prefill_reserve(cuda_attention *attention, const backend_limits *limits);
cudaError_t cuda_plans_reserve(cuda_attention *attention, const backend_limits *limits);
void cuda_plans_free(cuda_attention *attention);

/* Division by a launch's constant, as one multiplication. The product of the two must be below 2^31. */
struct quick_divisor {
    unsigned inverse;

    static quick_divisor of(unsigned divisor)
    {
        return {(1u << 31) / divisor + 1};
    }

    __device__ int quotient(unsigned dividend) const
    {
        return __umulhi(2 * dividend, inverse);
    }
};

constexpr int MMA_SIDE = 16; /* the rows and the depth of one tensor-core product */
constexpr float LOG2_E = 1.4426950408889634f;

/* The peak of a row that has seen no key. It is finite, so that subtracting it never makes NaN. */
constexpr float NO_PEAK = -1e30f;

/* In some kernels a row's peak moves only when a score passes it by this much, so sums are seldom rescaled.
 */
constexpr float PEAK_SLACK = 8;

DEVICE float slack_peak(float peak, float best)
{
    return best > peak + PEAK_SLACK ? best : peak;
}

/* Exactly 1 at 0, and exactly 0 far below. */
DEVICE float power_of_two(float exponent)
{
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

DEVICE float key_weight(float score, float scale, float peak)
{
    return power_of_two(fmaf(score, scale, -peak));
}

DEVICE float2 rotated(float2 pair, float cosine, float sine)
{
    return {fmaf(pair.x, cosine, -pair.y * sine), fmaf(pair.y, cosine, pair.x * sine)};
}

DEVICE float inverse_mass(float mass)
{
    return mass == 0 ? 0 : __frcp_rn(mass);
}

/* A row that saw no key gives 0. Adding 0 removes the sign of a zero, which masked keys can flip. */
DEVICE uint32_t output_pair(float low, float high, float inverse)
{
    return inverse == 0 ? 0 : pack_bf16(fmaf(low, inverse, 0), fmaf(high, inverse, 0));
}

/* `stride` is a row's size in BF16 items, whatever it holds. */
DEVICE const bf16 *page_rows(const paged_kv &kv, int stride, int page, int position)
{
    return static_cast<const bf16 *>(kv.cache) +
           ((size_t)page * PAGE_TOKENS + (unsigned)position % PAGE_TOKENS) * stride;
}

/* Eight items to copy. Absent ones become zeros, because unwritten cache rows may hold NaN. */
struct tile_source {
    const bf16 *from;
    bool present;
};

/* The same for one column of evenly spaced rows, of which the first `n_rows` are present. */
struct column_source {
    const bf16 *from;
    int stride, n_rows;
};

/* BF16 rows in shared memory. Each eight are a run of panels as in warp_groups.cuh, eight lines high. Warp
 * groups need the tile to start on 1,024 bytes, and others on 128. */
template <int WIDTH> struct shared_tile {
    static_assert(WIDTH % LINE_ITEMS == 0);
    static constexpr int ROW_BYTES = WIDTH * sizeof(bf16);
    char *base;

    DEVICE uint32_t offset_of(unsigned row, unsigned column)
    {
        return offset(row / 8 * 8, column / LINE_ITEMS * LINE_ITEMS) + row % 8 * LINE_BYTES +
               (column % LINE_ITEMS * 2 ^ row % 8 * 16);
    }

    __device__ char *at(unsigned row, unsigned column) const
    {
        return base + offset_of(row, column);
    }

    /* From one place to another, a multiple of 8 rows down and of 64 columns across. */
    DEVICE int offset(int down, int across)
    {
        return down * ROW_BYTES + across * 2 * 8;
    }

    __device__ shared_tile from_row(int row) const
    {
        return {base + offset(row, 0)};
    }

    /* For group_mma. Adding `described_step` moves it by whole steps of 16 rows and 16 columns. */
    __device__ uint64_t described() const
    {
        return describe_lines(shared_address(base), offset(0, LINE_ITEMS), offset(8, 0));
    }

    DEVICE int described_step(int down, int across)
    {
        return (offset(down * MMA_SIDE, across / 4 * LINE_ITEMS) + across % 4 * 32) >> 4;
    }

    /* This lane's address for `load_tiles` of 16 rows as a left operand, or for `load_tiles_transposed`. */
    __device__ uint32_t left(unsigned first_row) const
    {
        return shared_address(at(first_row + threadIdx.x % 16, threadIdx.x % WARP / 16 * 8));
    }

    /* The same as a right operand: registers 0 and 1 hold the first eight rows, and 2 and 3 the others. */
    __device__ uint32_t right(unsigned first_row) const
    {
        unsigned lane = threadIdx.x % WARP;
        return shared_address(at(first_row + lane % 8 + lane / 16 * 8, lane & 8));
    }

    /* Moves such an address by whole steps of 16 rows and 16 columns. */
    DEVICE uint32_t step(uint32_t address, unsigned down, unsigned across)
    {
        return (address ^ (across % 4 * 32)) + offset(down * MMA_SIDE, across / 4 * LINE_ITEMS);
    }

    /* The whole block starts copying; `source(row, column)` gives a tile_source. */
    template <int ROWS, int THREADS, typename Source>
    __device__ __forceinline__ void fill(Source source) const
    {
        constexpr int ROWS_AT_ONCE = THREADS / 8;
        static_assert(ROWS % ROWS_AT_ONCE == 0 && ROWS_AT_ONCE % 8 == 0);
        int row = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
        uint32_t to = shared_address(at(row, column));
#pragma unroll
        for (int down = 0; down < ROWS; down += ROWS_AT_ONCE)
#pragma unroll
            for (int across = 0; across < WIDTH; across += 64) {
                tile_source items = source(row + down, column + across);
                copy_async(to + offset(down, across), items.from, items.present);
            }
    }

    /* The same from `source(column)`, a column_source, with less arithmetic. */
    template <int ROWS, int THREADS, typename Source>
    __device__ __forceinline__ void fill_columns(Source source) const
    {
        int first_row = threadIdx.x / 8;
        fill<ROWS, THREADS>([&](int row, int column) {
            column_source items = source(column);
            auto *first = reinterpret_cast<const char *>(items.from + first_row * items.stride);
            size_t down_bytes = (size_t)(unsigned)items.stride * (unsigned)((row - first_row) * sizeof(bf16));
            return tile_source{reinterpret_cast<const bf16 *>(first + down_bytes), row < items.n_rows};
        });
    }
};

/* Adds the product with 16 columns, as `load_tiles` gave them, to two adjacent accumulators. */
DEVICE void mma_wide(float (*sums)[4], const uint32_t (&left)[4], const uint32_t (&right)[4])
{
    mma_bf16(sums[0], left, right[0], right[1]);
    mma_bf16(sums[1], left, right[2], right[3]);
}

/* Where this lane's items of an accumulator lie: [2 * half] and the next are in row `lane_row() + 8 * half`,
 * from column `lane_column()`. */
DEVICE int lane_row()
{
    return threadIdx.x % WARP / 4;
}

DEVICE int lane_column()
{
    return threadIdx.x % 4 * 2;
}

/* Masks one of this lane's rows, from the column after `last` on. */
template <int PIECES> DEVICE void hide_keys(float (&scores)[PIECES][4], int half, int last)
{
    last -= lane_column();
    unrolled<PIECES, 2>([&](int piece, int i) {
        float &score = scores[piece][2 * half + i];
        score = piece * 8 + i <= last ? score : -INFINITY;
    });
}

/* The same before the column `first`. */
template <int PIECES> DEVICE void hide_passed_keys(float (&scores)[PIECES][4], int half, int first)
{
    first -= lane_column();
    unrolled<PIECES, 2>([&](int piece, int i) {
        float &score = scores[piece][2 * half + i];
        score = piece * 8 + i >= first ? score : -INFINITY;
    });
}

/* The largest in one of this lane's rows, among its own columns. */
template <int PIECES> DEVICE float best_score(const float (&scores)[PIECES][4], int half)
{
    float best[2] = {scores[0][2 * half], scores[0][2 * half + 1]};
    unrolled<PIECES - 1, 2>(
        [&](int piece, int i) { best[i] = fmaxf(best[i], scores[piece + 1][2 * half + i]); });
    return fmaxf(best[0], best[1]);
}
