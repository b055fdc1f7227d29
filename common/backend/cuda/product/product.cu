/* Chooses a product's kernel and tile, and codes its input if that is still to do. */
#include <initializer_list>

#include "backend/cuda/product/job.cuh"

extern "C" {
#include "backend/cuda/runtime/overlap.h"
}

constexpr int WIDE = 0; /* in the place of a narrow tile's rows */

bool cuda_products_code_rows(void)
{
    static const bool has_fp8_mma = warps_multiply_fp8();
    return device_has_warp_groups() || has_fp8_mma;
}

static bool is_staged(const matrix &m)
{
    return device_has_warp_groups() && (m.format.fp8_inputs || m.n_in % LINE_ITEMS == 0);
}

static bool has_wide_tiles(const matrix &m, bool gated)
{
    return rows_in_line(m.format.element) == 2 || wide_takes(m, gated);
}

/* Widening FP4 through shared memory pays where most tiles are full. */
static bool stays_packed(const product &p)
{
    int n_rows = is_grouped(p) ? p.groups.mean_rows : p.op.n_rows;
    return is_dequantized(p.weights) || (p.weights.format.element == DTYPE_E2M1 &&
                                         (n_rows < WIDE_ROWS * 3 / 4 || !wide_takes(p.weights, halving(p))));
}

int cuda_tile_rows(const matrix *gated, int n_slots, int n_matrices)
{
    /* A wide tile loads no rows that it lacks, and codes what it activates, so it wins early. */
    if (is_staged(*gated) && has_wide_tiles(*gated, true) &&
        n_slots >= (is_dequantized(*gated) ? 9 : 6) * n_matrices)
        return WIDE_ROWS;
    int rows =
        n_slots * 5 / 4 / n_matrices + 2; /* Routing is uneven, and a second tile reads its weights again. */
    return rows <= MIN_TILE_ROWS             ? MIN_TILE_ROWS
           : rows <= 32 && is_staged(*gated) ? 32
           : rows <= 64                      ? 64
                                             : 128;
}

/* cuBLASLt cannot activate as it writes, but has more shapes of tile. So we win where wide tiles fill their
 * waves, and where a product is so short that one more launch tells. */
static bool wins_by_activating(const matrix &m, int n_rows)
{
    constexpr int64_t SHORT_ITEMS = 8 << 20;
    int n_processors = cuda_attribute(cudaDevAttrMultiProcessorCount);
    int64_t n_tiles = (int64_t)CEIL_DIV(n_rows, WIDE_ROWS) * CEIL_DIV(m.n_out, WIDE_CHANNELS),
            room = ROUND_UP(n_tiles, n_processors) * WIDE_ROWS * WIDE_CHANNELS;
    bool is_short = (int64_t)m.n_out * m.n_in <= SHORT_ITEMS && n_tiles <= n_processors;
    return is_short || 10 * (int64_t)n_rows * m.n_out >= 9 * room;
}

bool cuda_product_is_fastest(const matmul_op *op)
{
    const matrix &m = *op->weights;
    return m.format.element != DTYPE_BF16 || (op->n_rows <= MIN_TILE_ROWS && device_has_warp_groups()) ||
           (op->activated && is_staged(m) && wide_takes(m, true) && wins_by_activating(m, op->n_rows));
}

static bool may_be_half_wide(const product &p)
{
    return p.weights.format.element == DTYPE_E4M3 && wide_takes(p.weights, false) && !p.op.activated &&
           !p.op.f32_out;
}

/* The cycles that an H100's processor takes for a line of a tile's weights. */
static int cycles_of(const product &p, int tile_rows)
{
    constexpr struct {
        int wide, half_empty, narrow_128, narrow_64, narrow_32;
    } OF_BF16 = {1100, 680, 600, 410, 270}, OF_FP8 = {1300, 1050, 1200, 640, 270},
      OF_FP4 = {2300, 1600, 1200, 640, 300}, OF_DEQUANTIZED = {2350, 1630, 1300, 500, 340};
    const auto &of = is_dequantized(p.weights)                ? OF_DEQUANTIZED
                     : p.weights.format.element == DTYPE_E2M1 ? OF_FP4
                     : p.weights.format.element == DTYPE_E4M3 ? OF_FP8
                                                              : OF_BF16;
    return tile_rows == WIDE  ? (p.op.n_rows <= WIDE_ROWS / 2 ? of.half_empty : of.wide)
           : tile_rows == 128 ? (may_be_half_wide(p) ? 760 : of.narrow_128)
           : tile_rows == 64  ? (narrow_channels(p, 64) > 128 ? 1400 : of.narrow_64)
                              : of.narrow_32;
}

/* The tile whose busiest processor is done first. */
static int choose_staged_tile(const product &p)
{
    bool may_be_wide = has_wide_tiles(p.weights, halving(p)) && !p.op.f32_out && count_parts(p) == 1;
    int n_rows = is_grouped(p) ? p.groups.tile_rows : p.op.n_rows;
    if (n_rows <= MIN_TILE_ROWS)
        return n_rows <= 8 && is_dequantized(p.weights) ? 8 : MIN_TILE_ROWS;
    if (is_grouped(p))
        return n_rows == WIDE_ROWS && may_be_wide ? WIDE : n_rows;
    int best = 0, n_processors = cuda_attribute(cudaDevAttrMultiProcessorCount);
    int64_t least = INT64_MAX;
    for (int rows : {WIDE, 128, 64, 32}) {
        int cluster = rows == WIDE ? 1 : narrow_cluster(p, rows);
        int64_t n_blocks = rows == WIDE ? count_tiles(p, WIDE_ROWS, WIDE_CHANNELS)
                                        : count_tiles(p, rows, narrow_channels(p, rows)) * cluster;
        int64_t time = CEIL_DIV(n_blocks, n_processors) * cycles_of(p, rows) / cluster;
        if (time < least && (rows != WIDE || may_be_wide))
            best = rows, least = time;
    }
    return best;
}

/* For a kernel that reads no tiles. The codes stand for their scales too, which change with them. */
static footprint footprint_of(const product &p)
{
    const matmul_op &op = p.op;
    size_t n_out = is_grouped(p) ? p.groups.n_tiles : op.n_rows, more_heads = count_heads(p) - 1;
    size_t in_items = (op.n_rows - 1L) * op.in_stride + more_heads * op.in_step + p.weights.n_in;
    size_t out_items = (n_out - 1) * op.out_stride + more_heads * op.out_step + p.weights.n_out;
    extent activated = {op.activated, n_out * p.weights.n_out / 2 * sizeof(bf16)};
    extent out = {op.out, out_items * (op.f32_out ? sizeof(float) : sizeof(bf16))};
    extent codes = {op.coded_in.codes, (size_t)op.n_rows * op.coded_in.stride};
    return {{{op.in, in_items * sizeof(bf16)}, codes, {p.groups.matrices, n_out * sizeof(int32_t)}},
            {op.activated ? activated : out}};
}

template <typename Launch> static void launch_overlapping(product &p, cudaStream_t stream, Launch launch_it)
{
    footprint touched = footprint_of(p);
    p.overlaps = cuda_may_overlap(&touched, stream);
    p.starts_next = p.overlaps && !is_grouped(p);
    launch_it();
    if (!p.starts_next) /* If it does, the next kernel may meet the one before this too. */
        cuda_declare(&touched, stream);
}

/* It overlaps nothing itself, but the next kernel may overlap it. */
static void launch_declared_narrow(const product &p, int tile_rows, cudaStream_t stream)
{
    launch_narrow(p, tile_rows, stream);
    footprint touched = footprint_of(p);
    if (!p.groups.tiles)
        cuda_declare(&touched, stream);
}

static coded_rows quantize_input(const product &p, const coded_rows &room, cudaStream_t stream)
{
    quantize_op op = {p.op.in,        room,           p.op.n_rows, p.op.in_stride,
                      p.weights.n_in, count_heads(p), p.op.in_step};
    op.out.stride = MIN(room.stride, op.n_parts * ROUND_UP(op.width, E4M3_BLOCK));
    cuda_quantize(&op, stream);
    return op.out;
}

bool cuda_product(const matmul_op *op, const row_groups *groups, const coded_rows *room, cudaStream_t stream)
{
    product p = {as_kept(*op->weights), *op, groups ? *groups : row_groups{}, false};
    p.layout = coded_matrix(p.weights);
    if (is_dequantized(p.weights))
        p.runs = run_finder(p.weights.format);
    if (op->n_rows == 0)
        return false;
    p.reads_once = groups ? groups->n_tiles <= 2 * p.weights.count : op->n_rows <= 32;
    bool codes_rows = p.weights.format.fp8_inputs;
    bool has_few_rows = groups ? groups->matrices != nullptr : op->n_rows <= FEW_ROWS;
    int tile_rows = groups ? groups->tile_rows : op->n_rows;
    if (!codes_rows || has_few_rows)
        p.op.coded_in = {};
    if (codes_rows && has_few_rows && is_staged(p.weights) && few_rows_fit(p)) {
        launch_overlapping(p, stream, [&] { launch_few_rows(p, stream); });
        return false;
    }
    if (codes_rows && !p.op.coded_in.codes)
        p.op.coded_in = quantize_input(p, *room, stream);

    bool by_warps = !is_staged(p.weights) || (!codes_rows && !p.groups.tiles && tile_rows <= MIN_TILE_ROWS &&
                                              !is_dequantized(p.weights));
    if (by_warps && !codes_rows && !p.groups.tiles)
        launch_overlapping(p, stream, [&] { launch_by_warps(p, tile_rows, stream); });
    else if (by_warps)
        launch_by_warps(p, tile_rows, stream);
    else if (int rows = choose_staged_tile(p); rows == WIDE_ROWS && may_be_half_wide(p))
        launch_half_wide(p, stream);
    else if (rows != WIDE)
        launch_declared_narrow(p, rows, stream);
    else if (stays_packed(p))
        launch_wide_packed(p, stream);
    else {
        if (has_few_rows)
            p.op.coded_activated = {};
        launch_wide(p, stream);
        return p.op.coded_activated.codes != nullptr;
    }
    return false;
}
