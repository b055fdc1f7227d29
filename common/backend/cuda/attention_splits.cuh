/* How decode attention shares out a sequence's keys without changing any bits.
 *
 * Positions are cut into splits at fixed places. Each split's softmax starts from nothing, and a row's result
 * is defined as the left fold of its splits' states. So the work can be shared out in any way that keeps the
 * fold's order: a group's first block folds as many splits as it likes in registers, other blocks leave one
 * state for each later split in scratch memory, and a second kernel carries the fold on through those. */
#pragma once

#include "backend/cuda/attention_tiles.cuh"

/* Splits double in width each time the position quadruples. From 128 keys, 16 reach 2,048 and 88 reach
 * 32,768. */
constexpr int LOG2_NARROWEST_SPLIT = 7, FIRST_WIDENING = 2048;

constexpr int MAX_PORTION_KEYS = 4096; /* so that the last blocks to start are short */
constexpr int SPARE_PORTIONS = 7;      /* for sequences that are far longer than the others */

/* A run of splits of one width. */
struct split_level {
    int first_split = 0, start = 0, end = FIRST_WIDENING, log2_width = LOG2_NARROWEST_SPLIT;

    __host__ __device__ int end_split() const
    {
        return first_split + ((end - start) >> log2_width);
    }

    __host__ __device__ split_level next() const
    {
        return {end_split(), end, 4 * end, log2_width + 1};
    }
};

/* The number of splits that start before `position`. */
PORTABLE int splits_before(split_level level, int position)
{
    while (position > level.end)
        level = level.next();
    return level.first_split + ((position - level.start - 1) >> level.log2_width) + 1;
}

DEVICE int split_start(split_level level, int split)
{
    while (split > level.end_split())
        level = level.next();
    return level.start + ((split - level.first_split) << level.log2_width);
}

/* One step of the fold. All kernels use it, so all round alike. */
struct fold_step {
    float keep, add;

    __device__ float operator()(float total, float part) const
    {
        return fmaf(total, keep, __fmul_rn(part, add));
    }
};

/* Folds a split's (peak, mass) into the total, and says how its sums are to follow. */
DEVICE fold_step fold_stats(float2 &total, float2 part)
{
    float peak = fmaxf(total.x, part.x);
    fold_step step = {power_of_two(total.x - peak), power_of_two(part.x - peak)};
    total = {peak, step(total.y, part.y)};
    return step;
}

struct decode_params {
    attention_op op;
    split_level first_level;
    int heads_per_kv, n_row_tiles, n_groups;
    int n_stages, n_resident_blocks, n_portions, max_parts;
    float *part_sums;    /* [max_parts, n_rows, n_heads, v_dim] */
    float2 *part_stats;  /* [max_parts, n_rows, n_heads] */
    int *n_parts;        /* [n_groups]; with only one, the output is already written */
    const float *angles; /* by which the last `n_pairs` pairs of each output are rotated back */
    int n_pairs;
};

DEVICE void rotate_back(const decode_params &p, int64_t row, int column, float &low, float &high)
{
    int pair = p.n_pairs - (p.op.v_dim - column) / 2;
    if (pair < 0 || pair >= p.n_pairs)
        return;
    const float *angles = p.angles + row * 2 * p.n_pairs + pair;
    float cosine = angles[0], sine = angles[p.n_pairs], rotated = fmaf(low, cosine, high * sine);
    high = fmaf(high, cosine, -low * sine);
    low = rotated;
}

/* The splits that one block computes. The group's first `n_folded` make its part 0. */
struct portion {
    int length, n_splits, n_folded, first_split, end_split;
};

/* For portions of about `keys` keys. One block of each group is to record how many parts it has. */
DEVICE portion cut_portion(const decode_params &p, int group, int length, int keys, bool records)
{
    int index = blockIdx.y;
    keys = max(max(keys, 1 << p.first_level.log2_width), CEIL_DIV(length, (int)gridDim.y));
    auto before = [&](int position) { return splits_before(p.first_level, position); };
    int n_splits = max(before(length), 1); /* a group of padding rows has one, without keys */
    int n_folded = max(min(before(keys), n_splits), n_splits - p.max_parts + 1);
    if (records && gridDim.y > 1 && index == 0 && threadIdx.x == 0)
        p.n_parts[group] = n_splits - n_folded + 1;
    return {length, n_splits, n_folded, index == 0 ? 0 : max(n_folded, before(index * keys)),
            min(n_splits, max(n_folded, before((index + 1) * keys)))};
}

/* Shares the keys out so that the GPU is full. This changes no bits, so a sample of the lengths will do. */
DEVICE portion plan_portion(const decode_params &p, int group, bool records)
{
    const int32_t *positions = p.op.kv.positions;
    int lane = threadIdx.x % WARP, group_rows = p.op.group_rows;
    int own = positions[group * group_rows + min(lane, group_rows - 1)];
    int sampled = positions[lane * p.n_groups / WARP * group_rows];
    int length = warp_max(own) + 1;
    float even_keys = __fdividef((float)warp_sum(sampled + 1) * gridDim.x, WARP * p.n_resident_blocks);
    return cut_portion(p, group, length, (int)fminf(even_keys + 1, MAX_PORTION_KEYS), records);
}

DEVICE int portion_end_key(const decode_params &p, const portion &work)
{
    return min(split_start(p.first_level, work.end_split), max(work.length, 1));
}

/* (group, KV head, tile of rows) by portions. */
static inline dim3 decode_grid(const decode_params &p)
{
    return dim3(p.n_groups * (p.op.n_heads / p.heads_per_kv) * p.n_row_tiles, p.n_portions);
}

/* For blocks of `tile_rows` (token, head) rows, of which a processor holds `resident`. */
static inline decode_params plan_decode(const cuda_attention *a, const attention_op *op, int n_kv_heads,
                                        int tile_rows, int resident, int log2_first_split)
{
    CHECK(op->scale > 0 && op->group_rows >= 1 && op->group_rows <= MAX_GROUP_ROWS);
    CHECK(op->n_rows % op->group_rows == 0 && op->v_dim <= a->part_width);
    decode_params p = {};
    p.op = *op;
    p.first_level.log2_width = log2_first_split;
    p.heads_per_kv = op->n_heads / n_kv_heads;
    p.n_row_tiles = CEIL_DIV(op->group_rows * p.heads_per_kv, tile_rows);
    p.n_groups = op->n_rows / op->group_rows;
    p.n_resident_blocks = resident * a->n_processors;
    int fitting_parts = (int)(a->part_capacity / ((size_t)op->n_rows * op->n_heads));
    p.max_parts = op->n_rows <= a->max_decode_rows ? MAX(fitting_parts, 1) : 1;
    p.n_portions = MIN(p.max_parts, CEIL_DIV(p.n_resident_blocks, (int)decode_grid(p).x) + SPARE_PORTIONS);
    p.part_sums = a->part_sums;
    p.part_stats = a->part_stats;
    p.n_parts = a->n_parts;
    return p;
}

void cuda_latent_decode(cuda_attention *attention, const attention_op *op);

/* After a kernel that may have left parts. */
void cuda_decode_merge(cuda_attention *attention, const decode_params &p);
