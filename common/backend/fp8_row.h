/* How a row of KV is stored in FP8, on every device and on the wire:
 *
 *     [E4M3 codes, group by group | an F32 scale for each group | the other channels, in BF16]
 *
 * Each group and each part starts on 16 bytes, and the bytes between them mean nothing. A channel is its code
 * times its group's scale. Scales are powers of two, so that product is exact in BF16. A group that held NaN
 * or infinity has a scale of NaN, so readers need not know the code for NaN. */
#pragma once

#include "base/e4m3.h"

enum { FP8_ROW_ALIGN = 16, FP8_LATENT_GROUP = 128 };

/* All zeros stands for rows of BF16. */
typedef struct {
    int n_coded, group_width; /* the row's first channels, and how many of them share a scale */
    int group_bytes, scales_at, plain_at, row_bytes;
} fp8_row;

PORTABLE int fp8_row_align(int bytes)
{
    return (bytes + FP8_ROW_ALIGN - 1) / FP8_ROW_ALIGN * FP8_ROW_ALIGN;
}

/* The byte at which a coded channel lies. */
PORTABLE int fp8_row_code_at(const fp8_row *f, int column)
{
    return column / f->group_width * f->group_bytes + column % f->group_width;
}

/* The same for a channel that stays in BF16, as all do in a row of BF16. */
PORTABLE int fp8_row_plain_at(const fp8_row *f, int column)
{
    return f->plain_at + (column - f->n_coded) * (int)sizeof(bf16);
}

PORTABLE fp8_row fp8_row_of(int n_coded, int group_width, int n_plain)
{
    fp8_row f = {n_coded, group_width, fp8_row_align(group_width), 0, 0, 0};
    int n_groups = (n_coded + group_width - 1) / group_width;
    f.scales_at = fp8_row_align(fp8_row_code_at(&f, n_coded));
    f.plain_at = f.scales_at + fp8_row_align(n_groups * (int)sizeof(float));
    f.row_bytes = fp8_row_plain_at(&f, n_coded + n_plain);
    return f;
}

/* Each head of K and of V is a group. */
PORTABLE fp8_row fp8_row_for_gqa(int n_kv_heads, int head_dim)
{
    return fp8_row_of(2 * n_kv_heads * head_dim, head_dim, 0);
}

/* The rotary channels stay in BF16. */
PORTABLE fp8_row fp8_row_for_mla(int rank, int rope_dim)
{
    return fp8_row_of(rank, FP8_LATENT_GROUP, rope_dim);
}

/* Orders channels by size, with NaN above all. */
PORTABLE uint32_t fp8_magnitude(bf16 value)
{
    return value & 0x7fffu;
}

/* The least scale that brings a group's largest magnitude within 448, kept where every code times it is a
 * normal BF16 number. */
PORTABLE float fp8_scale(uint32_t largest)
{
    if (largest >= 0x7f80)
        return float_from_bits(0x7fc00000);
    int exponent = (int)((largest + 0x1f) >> 7) - 127 - 8; /* The sum carries above a fraction of 1.75. */
    exponent = exponent < -117 ? -117 : exponent > 119 ? 119 : exponent;
    return float_from_bits((uint32_t)(exponent + 127) << 23);
}

/* Stores `n` channels from `column` on, which are either whole groups or not coded. */
static inline void fp8_row_store(const fp8_row *f, void *row, int column, const bf16 *channels, int n)
{
    if (column >= f->n_coded) {
        memcpy((char *)row + fp8_row_plain_at(f, column), channels, n * sizeof *channels);
        return;
    }
    for (int group = column / f->group_width; n > 0; group++) {
        int width = n < f->group_width ? n : f->group_width;
        uint32_t largest = 0;
        for (int i = 0; i < width; i++)
            largest = fp8_magnitude(channels[i]) > largest ? fp8_magnitude(channels[i]) : largest;
        float scale = fp8_scale(largest), inverse = 1 / scale;
        memcpy((char *)row + f->scales_at + group * sizeof scale, &scale, sizeof scale);
        e4m3 *codes = (e4m3 *)row + group * f->group_bytes;
        for (int i = 0; i < width; i++)
            codes[i] = e4m3_from_float(bf16_to_float(channels[i]) * inverse);
        channels += width;
        n -= width;
    }
}
