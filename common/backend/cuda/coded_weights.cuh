/* How E4M3 weights lie on a GPU, and how they become BF16.
 *
 *     [group of 8 rows, panel of 64 columns, lane, step of 16 columns] words of codes, then [group, panel]
 * scales
 *
 * A word holds the four codes that its lane gives one tensor-core step. Their bits are placed so that a few
 * masks make two pairs of BF16 numbers, each 2^-120 of its code. A scale makes up for that, so it must be
 * below 256; it is kept as the sum of two BF16 numbers. */
#pragma once

#include "backend/cuda/device.cuh"

constexpr int GROUP_ROWS = 8, PANEL_COLUMNS = 64, PANEL_STEPS = PANEL_COLUMNS / 16;
constexpr int GROUP_PANEL_BYTES = GROUP_ROWS * PANEL_COLUMNS;

struct coded_matrix {
    uint4 *codes;
    uint32_t *scales;
    int n_panels;
    size_t n_scales;

    __host__ __device__ explicit coded_matrix(const matrix &m)
        : codes(static_cast<uint4 *>(m.data)), n_panels(CEIL_DIV(m.n_in, PANEL_COLUMNS)),
          n_scales((size_t)m.count * m.n_out / GROUP_ROWS * n_panels)
    {
        scales = reinterpret_cast<uint32_t *>((uintptr_t)m.data + n_scales * GROUP_PANEL_BYTES);
    }
};

/* Half a word, from a code of the first pair and one of the second, which is eight columns on. */
DEVICE uint32_t interleave_codes(uint32_t first, uint32_t second)
{
    return (first & 0x80) << 8 | (first & 0x7f) << 4 | (second & 0x70) << 8 | (second & 0x80) << 4 |
           (second & 0x0f);
}

DEVICE uint32_t split_scale(float scale)
{
    float wide = scale * 0x1p120f, high = unpack_bf16(pack_bf16(wide, 0)).x;
    return pack_bf16(high, wide - high);
}

/* Every kernel decodes with this, so all see the same weights. */
struct weight_decoder {
    uint32_t high, low;

    __device__ explicit weight_decoder(uint32_t scale)
        : high((scale & 0xffff) * 0x10001), low((scale >> 16) * 0x10001)
    {
    }

    __device__ uint32_t scaled(uint32_t pair) const
    {
        return fma_bf16(pair, high, fma_bf16(pair, low, BF16_MINUS_ZEROS));
    }

    __device__ uint32_t first(uint32_t word) const
    {
        return scaled(word & 0x87f087f0);
    }

    __device__ uint32_t second(uint32_t word) const
    {
        return scaled((word << 4 & 0x80f080f0) | (word >> 4 & 0x07000700));
    }
};

DEVICE uint32_t word_of(uint4 words, int step)
{
    return step == 0 ? words.x : step == 1 ? words.y : step == 2 ? words.z : words.w;
}
