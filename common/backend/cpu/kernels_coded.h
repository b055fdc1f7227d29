/* Products with coded weights. Part of kernels_template.h.
 *
 * A block's bare codes, which are exact in BF16, are decoded into the first-level cache and multiplied like
 * any other panel. Its sums are then added, times its scales. */
#pragma once

#include "backend/cpu/coded_panels.h"

/* Writes two inputs' weights for a panel, from the low and high byte of each. */
INLINE void store_line(bf16 *out, octets low, octets high)
{
    store_words(out, (words)(((shorts)low & 0xff) | (shorts)high << 8));
    store_words(out + PANEL_WIDTH, (words)((shorts)low >> 8 | ((shorts)high & 0xff00)));
}

INLINE octets high_nibbles(octets codes)
{
    return (octets)((shorts)codes >> 4) & 0x0f;
}

/* A normal code's bits only move, and its exponent gains 120. Two more tables flip the bits that this gets
 * wrong in the eight smallest sizes, which are subnormal. */
INLINE void decode_e4m3_line(bf16 *out, octets codes)
{
    static const uint8_t high_bytes[16] = {0x3c, 0x3d, 0x3e, 0x3f, 0x40, 0x41, 0x42, 0x43,
                                           0xbc, 0xbd, 0xbe, 0xbf, 0xc0, 0xc1, 0xc2, 0xc3};
    static const uint8_t high_flips[16] = {0x3c, 0x07, 0x07, 0x07};
    static const uint8_t low_flips[16] = {0x00, 0x10, 0xa0, 0xf0, 0x40, 0x70, 0x20, 0x10};
    octets smallest = (codes & 0x7f) + 0x70;
    store_line(out, ((octets)((shorts)codes << 4) & 0xf0) ^ look_up(low_flips, smallest),
               look_up(high_bytes, high_nibbles(codes)) ^ look_up(high_flips, smallest));
}

INLINE void decode_e2m1_line(bf16 *out, octets nibbles)
{
    static const uint8_t high_bytes[16] = {0x00, 0x3f, 0x3f, 0x3f, 0x40, 0x40, 0x40, 0x40,
                                           0x80, 0xbf, 0xbf, 0xbf, 0xc0, 0xc0, 0xc0, 0xc0};
    static const uint8_t low_bytes[16] = {0x00, 0x00, 0x80, 0xc0, 0x00, 0x40, 0x80, 0xc0,
                                          0x00, 0x00, 0x80, 0xc0, 0x00, 0x40, 0x80, 0xc0};
    store_line(out, look_up(low_bytes, nibbles), look_up(high_bytes, nibbles));
}

/* Prefetches `ahead` bytes on. */
INLINE void decode_block(bf16 *out, dtype type, const char *lines, int n_cols, size_t ahead)
{
    enum { LINE_ITEMS = 2 * PANEL_WIDTH };
    for (const bf16 *end = out + n_cols * PANEL_WIDTH; out != end; lines += sizeof(octets)) {
        __builtin_prefetch(lines + ahead);
        octets codes = (octets)load_words(lines);
        if (type == DTYPE_E4M3) {
            decode_e4m3_line(out, codes);
            out += LINE_ITEMS;
        } else {
            decode_e2m1_line(out, codes & 0x0f);
            decode_e2m1_line(out + LINE_ITEMS, high_nibbles(codes));
            out += 2 * LINE_ITEMS;
        }
    }
}

INLINE floats load_scales(dtype type, const char *scales, int first)
{
    if (kept_scale_type(type) == DTYPE_F32)
        return (floats)load_words(scales + first * sizeof(float));
    uint8_t exponents __attribute__((vector_size(LANES)));
    memcpy(&exponents, scales + first, sizeof exponents);
    return (floats)(extend(__builtin_convertvector(exponents, halves)) << 23);
}

INLINE void multiply_blocks(const panel_product *p, dtype type, float *partial)
{
    _Alignas(CACHE_LINE_BYTES) bf16 decoded[STRIP_PANELS * PANEL_WIDTH * E4M3_BLOCK];
    size_t panel_bytes = PANEL_WIDTH * matrix_row_bytes(&(matrix){.n_in = p->n_in, .type = type});
    size_t stride = p->sum_stride, n_sums = p->n_rows * stride;
    float *sums = memset(p->sums, 0, n_sums * sizeof *sums);
    const char *codes = p->panels;
    panel_product part = *p;
    part.panels = decoded, part.sums = partial, part.streaming = false;
    for (int column = 0; column < p->n_in;
         column += part.n_in, codes += coded_block_bytes(type, PANEL_WIDTH)) {
        part.n_in = MIN(scale_block_cols(type), p->n_in - column);
        part.rows = (const staged_item *)p->rows + column;
        for (int panel = 0; panel < p->n_panels; panel++)
            decode_block(decoded + panel * PANEL_WIDTH * part.n_in, type,
                         codes + panel * panel_bytes + coded_scale_bytes(type, PANEL_WIDTH), part.n_in,
                         p->n_panels * panel_bytes);
        multiply(&part);
        for (int first = 0; first < p->n_panels * PANEL_WIDTH; first += LANES) {
            floats scales = load_scales(type, codes + first / PANEL_WIDTH * panel_bytes, first % PANEL_WIDTH);
            for (size_t at = first; at < n_sums; at += stride)
                store(sums + at, multiply_add(load(partial + at, LANES), scales, load(sums + at, LANES)),
                      LANES);
        }
    }
}

static void multiply_coded(const panel_product *p, dtype type, float *partial)
{
    if (type == DTYPE_E4M3)
        multiply_blocks(p, DTYPE_E4M3, partial);
    else
        multiply_blocks(p, DTYPE_E2M1, partial);
}
