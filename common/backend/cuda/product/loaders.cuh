/* What a product's loading warps copy into each stage. Lines past the tile's edge are left as they are, since
 * they reach only sums that nobody reads. Columns past the matrix's edge become zeros. */
#pragma once

#include "backend/cuda/kernels.h"
#include "backend/cuda/product/tile.cuh"

struct product {
    matrix weights;
    matmul_op op;
    row_groups groups; /* all zeros when every row meets every matrix */
};

/* A gated product's tile has gates in its first half and their partners in the second. */
DEVICE int halving(const product &p)
{
    return p.op.activated != nullptr;
}

DEVICE int output_row(const product &p, const row_tile &tile, int i)
{
    return p.groups.rows ? __ldcg(&p.groups.rows[tile.first + i]) : tile.first + i;
}

/* The row of the stack that a channel of the tile reads, or -1 past the edge. */
template <typename T> DEVICE int64_t weight_row(const product &p, const row_tile &tile, int in_tile)
{
    int span = T::CHANNELS >> halving(p), width = p.weights.n_out >> halving(p);
    int half = in_tile >= span, channel = blockIdx.x * span + in_tile - half * span;
    return channel < width ? (int64_t)tile.matrix * p.weights.n_out + half * width + channel : -1;
}

/* One thread's 16-byte pieces of N_LINES lines of BF16, which lie from AT on in each panel. */
template <typename T, int N_LINES, int AT> struct line_loader {
    static constexpr int PASS = LOADER_THREADS / 8, N_PASSES = CEIL_DIV(N_LINES, PASS);
    const bf16 *lines[N_PASSES]; /* NULL past the edge */
    int n_columns, first_column;
    uint32_t to;

    template <typename Line> __device__ line_loader(const product &p, uint32_t shared, Line line_at)
    {
        int line = threadIdx.x % LOADER_THREADS / 8, piece = threadIdx.x % 8;
        n_columns = p.weights.n_in, first_column = piece * 8;
        to = shared + AT + piece_offset(line, piece);
        unrolled<N_PASSES>(
            [&](int i) { lines[i] = line + i * PASS < N_LINES ? line_at(line + i * PASS) : nullptr; });
    }

    __device__ void copy(int step) const
    {
        uint32_t stage = to + step % T::STAGES * T::STAGE_BYTES;
        int first = step * T::DEPTH + first_column;
        if (step * T::DEPTH >= n_columns)
            return;
        unrolled<N_PASSES, T::PANELS>([&](int i, int panel) {
            int column = first + panel * LINE_ITEMS;
            if (lines[i])
                copy_async(stage + panel * T::PANEL_BYTES + i * PASS * LINE_BYTES,
                           lines[i] + (column < n_columns ? column : 0), column < n_columns);
        });
    }
};

/* The same for coded weights, of which a warp copies whole groups. */
template <typename T> struct code_loader {
    static constexpr int N_GROUPS = T::CHANNELS / GROUP_ROWS / LOADER_WARPS;
    static constexpr int CODE_BYTES = T::share::CODE_BYTES, SCALE_BYTES = T::share::SCALE_BYTES;
    static constexpr int UNIT_LANES = CODE_BYTES / 16,
                         PASS = WARP / UNIT_LANES; /* panels that a warp copies at once */
    coded_matrix<typename T::share> from;
    int64_t first_units[N_GROUPS]; /* negative past the edge */
    uint32_t to;

    __device__ code_loader(const product &p, const row_tile &tile, uint32_t shared)
        : from(p.weights), to(shared)
    {
        unrolled<N_GROUPS>([&](int i) {
            int64_t row = weight_row<T>(p, tile, group_of(i) * GROUP_ROWS);
            first_units[i] = row < 0 ? -1 : row / GROUP_ROWS * from.n_panels;
        });
    }

    DEVICE int group_of(int i)
    {
        return threadIdx.x % LOADER_THREADS / WARP + i * LOADER_WARPS;
    }

    __device__ void copy(int step) const
    {
        int lane = threadIdx.x % WARP, n_left = from.n_panels - step * T::PANELS;
        uint32_t stage = to + step % T::STAGES * T::STAGE_BYTES;
        unrolled<N_GROUPS>([&](int i) {
            if (n_left <= 0 || first_units[i] < 0)
                return;
            int64_t unit = first_units[i] + step * T::PANELS;
            const char *codes = from.codes_of(unit) + lane % UNIT_LANES * 16;
            unrolled<CEIL_DIV(T::PANELS, PASS)>([&](int pass) {
                int panel = pass * PASS + lane / UNIT_LANES;
                if (panel < T::PANELS)
                    copy_async(stage + panel * T::PANEL_BYTES + group_of(i) * CODE_BYTES +
                                   lane % UNIT_LANES * 16,
                               codes + (panel < n_left ? panel * CODE_BYTES : 0), panel < n_left);
            });
            if (lane >= T::PANELS)
                return;
            uint32_t scales = stage + T::SCALES_AT + (lane * T::GROUPS + group_of(i)) * SCALE_BYTES;
            if constexpr (SCALE_BYTES == 16)
                copy_async(scales, from.scales_of(unit + (lane < n_left ? lane : 0)), lane < n_left);
            else
                copy_word_async(scales, from.scales_of(unit + (lane < n_left ? lane : 0)), lane < n_left);
        });
    }
};

template <typename T> DEVICE auto weight_loader(const product &p, const row_tile &tile, uint32_t shared)
{
    if constexpr (T::CODED)
        return code_loader<T>(p, tile, shared);
    else
        return line_loader<T, T::CHANNELS, 0>(p, shared, [&](int line) {
            int64_t row = weight_row<T>(p, tile, line);
            return row < 0 ? nullptr : (const bf16 *)p.weights.data + row * p.weights.n_in;
        });
}

template <typename T> DEVICE auto input_loader(const product &p, const row_tile &tile, uint32_t shared)
{
    return line_loader<T, T::ROWS, T::INPUTS_AT>(p, shared, [&](int line) -> const bf16 * {
        if (line >= tile.n_rows)
            return nullptr;
        int64_t row = output_row(p, tile, line) / max(p.groups.outputs_per_input, 1);
        return p.op.in + row * p.op.in_stride + blockIdx.z * p.op.in_step;
    });
}
