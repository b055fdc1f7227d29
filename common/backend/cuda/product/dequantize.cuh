/* Four-bit weights that meet BF16 activations (W4A16). They become BF16 in registers, scales and all, and are
 * then summed as a BF16 matrix is.
 *
 * Codes lie as in coded_weights.cuh. A lane's word holds its eight codes of a "run" of 32 columns: pair j is
 * columns 8 j + 2 (lane % 4) and the next. A row's part of a unit is 1, 2 or 4 words:
 *
 * - E2M1 has a byte for each scale: 5 bits of exponent, below the row's largest, and 3 of fraction.
 * - U4 in groups of 32, without zeros, has a BF16 scale for each run.
 * - Other U4 has a BF16 scale and offset for each 1, 2 or 4 runs. */
#pragma once

#include "backend/cuda/product/coded_weights.cuh"

constexpr int RUN_COLUMNS = 32, RUNS = E4M3_BLOCK / RUN_COLUMNS, MAX_EXPONENT = 31;

/* How to find a run's two BF16 numbers in a row's words, so that one kernel reads every layout. */
struct run_finder {
    int row_bytes, word_at[RUNS];
    uint32_t selectors[RUNS]; /* for `prmt` */

    run_finder() = default;

    explicit run_finder(const weight_format &format) : row_bytes(unit_row_bytes(format))
    {
        for (int run = 0; run < RUNS; run++) {
            word_at[run] = run * row_bytes / RUNS / 4 * 4;
            if (format.element == DTYPE_U4)
                selectors[run] = has_bare_scales(format) ? 0x5410 + run % 2 * 0x22 : 0x3210;
            else
                selectors[run] = row_bytes == RUNS ? 0x4040 + run * 0x101 : 0x4140 + run % 2 * 0x202;
        }
    }
};

/* U4's codes are read as subnormal numbers, which one multiplication raises no further than to code / 64. */
constexpr float U4_DIVISOR = 64;

DEVICE bf16 u4_offset(int zero)
{
    return __float_as_uint((float)zero / -U4_DIVISOR) >> 16;
}

/* One code, where `pair_of` looks for it. Those of E2M1 must reach the sign, the lowest bits of the exponent
 * and the highest of the fraction: three by a rotation, and the fourth by one multiplication. */
DEVICE uint32_t place_code(dtype type, uint32_t code, int pair, int half)
{
    if (type == DTYPE_U4)
        return code << (4 * pair + 16 * half);
    if (pair == 3)
        return ((code & 1) << 4 | (code & 6) >> 1 | (code & 8)) << 16 * half;
    uint32_t placed = ((code & 7) << 6 | (code & 8) << 12) << 16 * half;
    return __funnelshift_l(placed, placed, 3 * pair);
}

/* As BF16: 2^-126 of the value in E2M1. In U4, 2^-133 of it in even pairs and 2^-129 in odd ones. */
template <dtype TYPE> DEVICE uint32_t pair_of(uint32_t word, int pair)
{
    if constexpr (TYPE == DTYPE_U4)
        return word >> pair / 2 * 8 & 0x000f000fu << pair % 2 * 4;
    return (pair < 3 ? __funnelshift_r(word, word, 3 * pair) : (word & 0x001b001b) * 0x1084) & 0x81c081c0;
}

DEVICE uint32_t both_halves(uint32_t pair, int half)
{
    uint32_t spread;
    if (half)
        asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high};}"
            : "=r"(spread)
            : "r"(pair));
    else
        asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low};}"
            : "=r"(spread)
            : "r"(pair));
    return spread;
}

/* Where a lane finds its two channels' codes in a panel, and their scales among a block's units. ONE_WORD
 * promises that a row has no more there, as in the commonest U4, which then takes fewer instructions. */
template <dtype TYPE, bool ONE_WORD = false> struct packed_places {
    static_assert(TYPE == DTYPE_U4 || !ONE_WORD);
    static constexpr int WORDS = TYPE == DTYPE_U4 && !ONE_WORD ? 2 : 1; /* of scales, for half a block */
    uint32_t codes[2][2], scales[2][2][WORDS];                          /* [half, side] */

    /* They stay in registers, since the products are bound by how many instructions they take. */
    __device__ packed_places(const run_finder &finder, int unit_stride, lane_channels channels)
    {
        unrolled<2, 2>([&](int half, int side) {
            unsigned channel = channels[side];
            codes[half][side] = kept(nibbles_offset(channel, half));
            unrolled<WORDS>([&](int run) {
                scales[half][side][run] =
                    kept(channel / GROUP_ROWS * unit_stride + channel % GROUP_ROWS * finder.row_bytes +
                         (ONE_WORD ? 0 : finder.word_at[2 * half + run]));
            });
        });
    }
};

/* A lane's share of half a block of two channels. */
template <dtype TYPE, bool ONE_WORD = false> struct packed_half {
    static constexpr int WORDS = packed_places<TYPE, ONE_WORD>::WORDS;
    uint2 codes[2];
    uint32_t scales[2][WORDS];

    __device__ __forceinline__ void read(const packed_places<TYPE, ONE_WORD> &places, uint32_t panel,
                                         uint32_t units, int half)
    {
        /* The loads then add the warp's part of each address for free. */
        panel = kept(panel), units = kept(units);
        unrolled<2>([&](int side) {
            codes[side] =
                *static_cast<const uint2 *>(__cvta_shared_to_generic(panel + places.codes[half][side]));
            unrolled<WORDS>([&](int run) {
                scales[side][run] = *static_cast<const uint32_t *>(
                    __cvta_shared_to_generic(units + places.scales[half][side][run]));
            });
        });
    }

    /* As the instruction's first operand. */
    __device__ __forceinline__ void dequantize(const run_finder &finder, int half,
                                               uint32_t (&a)[LINE_STEPS][4]) const
    {
        constexpr uint32_t EVEN_RAISES = 0x7f007f00, ODD_RAISES = 0x7d007d00;
        constexpr uint32_t LEAST_SCALES = ((254 - MAX_EXPONENT) << 7) * 0x10001;
        unrolled<2, 2>([&](int run, int side) {
            uint32_t two = scales[side][run % WORDS];
            if (!ONE_WORD)
                two = look_up_bytes(two, TYPE == DTYPE_U4 ? u4_offset(U4_DEFAULT_ZERO) : 0,
                                    finder.selectors[2 * half + run]);
            unrolled<4>([&](int j) {
                uint32_t pair = pair_of<TYPE>(run ? codes[side].y : codes[side].x, j);
                a[2 * run + j / 2][j % 2 * 2 + side] =
                    TYPE == DTYPE_U4
                        ? fma_bf16(fma_bf16(pair, j % 2 ? ODD_RAISES : EVEN_RAISES, both_halves(two, 1)),
                                   both_halves(two, 0), BF16_MINUS_ZEROS)
                        : fma_bf16(pair, both_halves(two * 16 + LEAST_SCALES, j / 2), BF16_MINUS_ZEROS);
            });
        });
    }
};
