/* What every product kernel is given, how it finds its tiles, and how sums leave shared memory. */
#pragma once

#include "backend/cuda/product/dequantize.cuh"
#include "backend/cuda/product/product.h"

struct product {
    matrix weights;
    matmul_op op;      /* with `coded_in` only if the kernel is to read that */
    row_groups groups; /* without tiles or matrices when every row meets every matrix */
    bool overlaps;     /* the kernel before it, as overlap.h allows */
    bool starts_next;  /* at once, while it overlaps, so that the next kernel's start is hidden too */
    bool reads_once;   /* each weight, which should then not push code and activations out of the L2 cache */
    coded_matrix layout;
    run_finder runs; /* of weights that are dequantised */
};

/* A GPU without FP8 tensor cores gives all weights BF16 activations, and lays four-bit ones out for those. */
static inline matrix as_kept(matrix m)
{
    m.format.fp8_inputs &= cuda_products_code_rows();
    return m;
}

static inline bool is_dequantized(const matrix &m)
{
    return dequantizes(m.format.element, as_kept(m).format.fp8_inputs ? DTYPE_E4M3 : DTYPE_BF16);
}

/* Blocks that start early crowd onto the processors that came free first. When there is one for each, asking
 * for over half of Hopper's shared memory keeps them apart, and leaves room for a block that shares. */
constexpr int ALONE_SHARED_BYTES = 115 * 1024, SHARING_SHARED_BYTES = 110 * 1024;

/* A gated product's tile has gates in its first half and their partners in the second. */
static inline __host__ __device__ int halving(const product &p)
{
    return p.op.activated != nullptr;
}

static inline __host__ __device__ bool is_grouped(const product &p)
{
    return p.groups.n_tiles > 0;
}

static inline int count_row_tiles(const product &p, int tile_rows)
{
    return is_grouped(p) ? p.groups.n_tiles : CEIL_DIV(p.op.n_rows, tile_rows);
}

/* The matrices that every row meets, each with columns of its own. */
static inline int count_heads(const product &p)
{
    return is_grouped(p) ? 1 : p.weights.count;
}

static inline int count_tiles(const product &p, int tile_rows, int channels)
{
    return CEIL_DIV(p.weights.n_out, channels) * count_row_tiles(p, tile_rows) * count_heads(p);
}

constexpr int MAX_PARTS = 2;

/* On Hopper, a single dequantised matrix with too few outputs to fill the GPU is summed in runs of so many
 * blocks, which are then added in order (split-K). It depends on the matrix alone. */
static inline int blocks_in_part(const product &p)
{
    constexpr int PART_ALIGN = 4, FILLING_OUTPUTS = 16384;
    bool may_split = is_dequantized(p.weights) && !is_grouped(p) && p.weights.count == 1;
    int n_parts = may_split ? MIN(MAX(FILLING_OUTPUTS / p.weights.n_out, 1), MAX_PARTS) : 1;
    return ROUND_UP(CEIL_DIV(p.layout.n_blocks, n_parts), PART_ALIGN);
}

static inline int count_parts(const product &p)
{
    return CEIL_DIV(p.layout.n_blocks, blocks_in_part(p));
}

/* Some slots, and the weights that they meet: the `across`th `channels` rows of a matrix. */
struct product_tile {
    row_tile rows;
    int across, channels;
};

/* Lists may be read before `await_inputs`, so never from the first-level cache. */
DEVICE row_tile find_rows(const product &p, int index, int head, int tile_rows)
{
    if (p.groups.tiles) {
        const row_tile &listed = p.groups.tiles[index];
        return {__ldcg(&listed.matrix), __ldcg(&listed.first), __ldcg(&listed.n_rows)};
    }
    if (p.groups.matrices) {
        int held = held_expert(__ldcg(&p.groups.matrices[index]), p.groups.first_matrix, p.weights.count);
        return {held, index, held >= 0};
    }
    return {head, index * tile_rows, min(tile_rows, p.op.n_rows - index * tile_rows)};
}

DEVICE int head_of(const product &p, const row_tile &rows)
{
    return is_grouped(p) ? 0 : rows.matrix;
}

DEVICE int input_of(const product &p, int listed)
{
    return p.groups.slots_per_input > 1 ? listed / p.groups.slots_per_input : listed;
}

DEVICE int input_row(const product &p, const row_tile &rows, int i)
{
    return input_of(p, p.groups.in_rows ? __ldcg(&p.groups.in_rows[rows.first + i]) : rows.first + i);
}

DEVICE int output_row(const product &p, const row_tile &rows, int i)
{
    return p.groups.out_rows ? __ldcg(&p.groups.out_rows[rows.first + i]) : rows.first + i;
}

/* The row of the stack that a channel of the tile reads, or -1 past the edge. */
DEVICE int weight_row(const product &p, const product_tile &tile, int in_tile)
{
    int span = tile.channels >> halving(p), width = p.weights.n_out >> halving(p);
    int half = in_tile >= span, channel = tile.across * span + in_tile - half * span;
    return channel < width && in_tile < tile.channels
               ? tile.rows.matrix * p.weights.n_out + half * width + channel
               : -1;
}

/* What is done to a channel's total at the end. */
struct channel_finish {
    float scale, bias;

    __device__ float operator()(float total) const
    {
        return fmaf(total, scale, bias);
    }
};

DEVICE channel_finish read_finish(const product &p, const product_tile &tile, int channel)
{
    int row = max(weight_row(p, tile, channel), 0);
    return {p.layout.row_scales ? p.layout.row_scales[row] : 1,
            p.groups.biases ? p.groups.biases[row] : -0.0f};
}

struct lane_finish {
    channel_finish sides[2];

    lane_finish() = default;

    __device__ lane_finish(const product &p, const product_tile &tile, lane_channels own)
        : sides{read_finish(p, tile, own[0]), read_finish(p, tile, own[1])}
    {
    }

    /* Of item `i` of an instruction's four. */
    __device__ float operator()(const float (&totals)[4], int i) const
    {
        return sides[i / 2](totals[i]);
    }
};

/* One loading thread's pieces of the weights' scales, which lie in a stage as [group, BLOCKS] units. */
template <dtype TYPE, dtype INPUT, int BLOCKS, int MOST_CHANNELS> struct unit_loader {
    static constexpr int PIECE_BYTES = TYPE == DTYPE_E4M3 ? 4 : 16;
    static constexpr int PASSES =
        dequantizes(TYPE, INPUT) ? CEIL_DIV(BLOCKS * MOST_CHANNELS, GROUP_THREADS) : 1;
    const char *from[PASSES] = {};
    int step_bytes = 0, bytes_left = 0;

    __device__ unit_loader(const product &p, const product_tile &tile, int thread)
    {
        if constexpr (TYPE != DTYPE_BF16) {
            int unit = dequantizes(TYPE, INPUT) ? p.layout.bytes_of_unit : unit_bytes(TYPE);
            step_bytes = BLOCKS * unit;
            int in_group = thread * PIECE_BYTES & (step_bytes - 1), shift = __ffs(step_bytes) - 1;
            bytes_left = p.layout.n_blocks * unit - in_group;
            unrolled<PASSES>([&](int i) {
                int64_t row =
                    weight_row(p, tile, ((thread + i * GROUP_THREADS) * PIECE_BYTES >> shift) * GROUP_ROWS);
                if (row >= 0)
                    from[i] = p.layout.units + row / GROUP_ROWS * p.layout.n_blocks * unit + in_group;
            });
        }
    }

    __device__ void copy(uint32_t units, int thread, int step) const
    {
        bool present = step * step_bytes < bytes_left;
        unrolled<PASSES>([&](int i) {
            if (!from[i])
                return;
            uint32_t to = units + (thread + i * GROUP_THREADS) * PIECE_BYTES;
            const char *piece = from[i] + (unsigned)(step * step_bytes);
            if constexpr (PIECE_BYTES == 16)
                copy_async(to, piece, present);
            else
                copy_word_async(to, piece, present);
        });
    }
};

/* Likewise one row's scales of the inputs, which lie as [BLOCKS, ROWS]. */
template <int BLOCKS, int ROWS> struct input_scale_loader {
    const float *from = nullptr;
    int stride, n_blocks_left;

    __device__ input_scale_loader(const product &p, const row_tile &rows, int thread)
        : stride(p.op.coded_in.max_rows), n_blocks_left(CEIL_DIV(p.weights.n_in, E4M3_BLOCK))
    {
        if (p.op.coded_in.codes && thread < rows.n_rows)
            from = p.op.coded_in.scales + (int64_t)head_of(p, rows) * n_blocks_left * stride +
                   input_row(p, rows, thread);
    }

    __device__ void copy_next(uint32_t scales, int thread)
    {
        if (!from)
            return;
        unrolled<BLOCKS>([&](int i) {
            copy_word_async(scales + (i * ROWS + thread) * sizeof(float), from + i * stride,
                            i == 0 || i < n_blocks_left);
        });
        from += BLOCKS * stride;
        n_blocks_left -= BLOCKS;
    }
};

/* A warp's totals of 16 channels by 8 rows, into [row, stride] from `to` on. */
DEVICE void store_totals(float *to, int stride, const float (&totals)[4], const lane_finish &finish)
{
    int lane = threadIdx.x % WARP;
    to += lane % 4 * 2 * stride + lane / 4;
    unrolled<4>([&](int i) { to[i % 2 * stride + i / 2 * GROUP_ROWS] = finish(totals, i); });
}

DEVICE float activate(float gate, float up, gated_activation activation)
{
    float2 rounded = unpack_bf16(pack_bf16(gate, up));
    return swiglu(rounded.x, rounded.y, activation);
}

/* `totals` is [tile.rows.n_rows, stride] in shared memory. */
DEVICE void write_output(const product &p, const product_tile &tile, const float *totals, int stride,
                         int thread, int n_threads)
{
    int span = tile.channels >> halving(p), width = p.weights.n_out >> halving(p), pieces = span / 8;
    int in_tile = thread % pieces * 8, channel = tile.across * span + in_tile;
    if (channel >= width)
        return;
    for (int i = thread / pieces; i < tile.rows.n_rows; i += n_threads / pieces) {
        const float *from = totals + i * stride + in_tile;
        int64_t row = output_row(p, tile.rows, i),
                at = row * p.op.out_stride + head_of(p, tile.rows) * p.op.out_step + channel;
        float x[8], up[8];
        load8(x, from);
        if (p.op.activated) {
            load8(up, from + span);
            unrolled<8>([&](int j) { x[j] = activate(x[j], up[j], p.op.activation); });
            store8(p.op.activated + row * width + channel, x);
        } else if (p.op.f32_out) {
            store8((float *)p.op.out + at, x);
        } else {
            store8((bf16 *)p.op.out + at, x);
        }
    }
}

/* by_warps.cu, for any GPU */
bool warps_multiply_fp8();
void launch_by_warps(const product &p, int tile_rows, cudaStream_t stream);

/* Hopper's: few.cu; narrow.cu, in tiles of 16, 32, 64 or 128 rows; and wide.cu or wide_packed.cu */
constexpr int WIDE_ROWS = 128, WIDE_CHANNELS = 256;
int narrow_channels(const product &p, int tile_rows);
int narrow_cluster(const product &p,
                   int tile_rows); /* blocks that share a tile, each with a part of its sums */
bool few_rows_fit(const product &p);
void launch_few_rows(const product &p, cudaStream_t stream);
void launch_narrow(const product &p, int tile_rows, cudaStream_t stream);
bool wide_takes(const matrix &m, bool gated);
void launch_wide(const product &p, cudaStream_t stream);
void launch_half_wide(const product &p, cudaStream_t stream); /* in the place of a narrow tile of 128 rows */
void launch_wide_packed(const product &p, cudaStream_t stream);
