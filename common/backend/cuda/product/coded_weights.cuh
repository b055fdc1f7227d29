/* How coded weights lie on a GPU, and how they become BF16.
 *
 * A unit is a group of 8 rows by a panel of 64 columns. A matrix is [group, panel] units' codes, then their
 * scales. A unit's codes are one share for each lane of a warp: those that the lane gives to the panel's four
 * tensor-core steps, which is a pair of columns in every eight of row lane / 4. Their bits are placed so that
 * a few masks make pairs of BF16 numbers, each a tiny fixed multiple of its code. The scales make up for
 * that.
 *
 * Every kernel decodes with `pair`, so all see the same weights. */
#pragma once

#include "backend/cuda/runtime/device.cuh"

constexpr int GROUP_ROWS = 8, PANEL_COLUMNS = 64, PANEL_STEPS = PANEL_COLUMNS / 16;

/* A word holds one step's codes, each of which becomes 2^-120 of itself. A unit has one scale, which must be
 * below 256, and is kept as the sum of two BF16 numbers. */
struct e4m3_share {
    static constexpr int CODE_BYTES = WARP * sizeof(uint4), SCALE_BYTES = sizeof(uint32_t); /* of a unit */
    uint4 words;
    uint32_t scale;

    __device__ void read(const char *unit_codes, const char *unit_scales, int lane)
    {
        words = reinterpret_cast<const uint4 *>(unit_codes)[lane];
        scale = *reinterpret_cast<const uint32_t *>(unit_scales);
    }

    /* The lane's weights among the columns from 8 * i on. */
    __device__ uint32_t pair(int i) const
    {
        uint32_t word = i < 2 ? words.x : i < 4 ? words.y : i < 6 ? words.z : words.w;
        uint32_t tiny = i % 2 == 0 ? word & 0x87f087f0 : (word << 4 & 0x80f080f0) | (word >> 4 & 0x07000700);
        uint32_t high = (scale & 0xffff) * 0x10001, low = (scale >> 16) * 0x10001;
        return fma_bf16(tiny, high, fma_bf16(tiny, low, BF16_MINUS_ZEROS));
    }

    /* Half a word, from the codes of a column and of every eighth after it. */
    template <typename Code> DEVICE uint32_t interleave(Code code)
    {
        uint32_t first = code(0), second = code(1);
        return (first & 0x80) << 8 | (first & 0x7f) << 4 | (second & 0x70) << 8 | (second & 0x80) << 4 |
               (second & 0x0f);
    }

    DEVICE void write_scale(char *unit_scales, int row, int word, float scale)
    {
        float wide = scale * 0x1p120f, high = unpack_bf16(pack_bf16(wide, 0)).x;
        if (row == 0 && word == 0)
            *reinterpret_cast<uint32_t *>(unit_scales) = pack_bf16(high, wide - high);
    }
};

/* A word holds two steps' codes, which share a scale, and each becomes 2^-126 of itself. A scale is kept as
 * the exponent of a BF16 number, [row, word]. One product a pair is all that the bandwidth leaves time for,
 * so a scale above 2 becomes infinite. */
struct e2m1_share {
    static constexpr int CODE_BYTES = WARP * sizeof(uint2), SCALE_BYTES = GROUP_ROWS * sizeof(uint16_t);
    uint2 words;
    uint32_t exponents;

    __device__ void read(const char *unit_codes, const char *unit_scales, int lane)
    {
        words = reinterpret_cast<const uint2 *>(unit_codes)[lane];
        exponents = reinterpret_cast<const uint16_t *>(unit_scales)[lane / 4];
    }

    __device__ uint32_t pair(int i) const
    {
        uint32_t word = i < 4 ? words.x : words.y;
        uint32_t scale = __byte_perm(exponents, 0, i < 4 ? 0x4040 : 0x4141) << 7;
        uint32_t tiny = i % 4 < 3
                            ? word << 3 * (i % 4) & 0x81c081c0
                            : (word << 1 & 0x80008000) | (word >> 5 & 0x01000100) | (word >> 4 & 0x00c000c0);
        return fma_bf16(tiny, scale, BF16_MINUS_ZEROS);
    }

    /* Three codes keep the shape that they have in BF16, and the fourth fills the gaps. */
    template <typename Code> DEVICE uint32_t interleave(Code code)
    {
        uint32_t last = code(3), half = (last & 12) << 11 | (last & 3) << 10;
        unrolled<3>([&](int i) { half |= ((code(i) & 8) << 12 | (code(i) & 7) << 6) >> 3 * i; });
        return half;
    }

    DEVICE void write_scale(char *unit_scales, int row, int word, float scale)
    {
        unit_scales[2 * row + word] = (char)min((float_to_bits(scale) >> 23) + 126, 255u);
    }
};

template <typename Share> struct coded_matrix {
    int n_panels;
    size_t n_units;
    char *codes, *scales;

    __host__ __device__ explicit coded_matrix(const matrix &m)
        : n_panels(CEIL_DIV(m.n_in, PANEL_COLUMNS)),
          n_units((size_t)m.count * m.n_out / GROUP_ROWS * n_panels), codes(static_cast<char *>(m.data)),
          scales(reinterpret_cast<char *>((uintptr_t)m.data + n_units * Share::CODE_BYTES))
    {
    }

    size_t bytes() const
    {
        return n_units * (Share::CODE_BYTES + Share::SCALE_BYTES);
    }

    __device__ char *codes_of(int64_t unit) const
    {
        return codes + unit * Share::CODE_BYTES;
    }

    __device__ char *scales_of(int64_t unit) const
    {
        return scales + unit * Share::SCALE_BYTES;
    }
};
