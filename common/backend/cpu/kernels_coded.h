/* Products with coded weights. Part of kernels_template.h.
 *
 * A span of columns is decoded to BF16 in the first-level cache, and multiplied like any other panel.
 * Four-bit codes are scaled as they are decoded. Those of E4M3 stay bare, since only so are they exact in
 * BF16, and their sums are added times their scales. */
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

/* It prefetches `ahead` bytes on. */
INLINE void decode_e4m3_block(bf16 *out, const char *lines, int n_cols, size_t ahead)
{
    for (const bf16 *end = out + n_cols * PANEL_WIDTH; out != end;
         lines += sizeof(octets), out += 2 * PANEL_WIDTH) {
        __builtin_prefetch(lines + ahead);
        decode_e4m3_line(out, (octets)load_words(lines));
    }
}

/* One panel's `n_cols`, which are up to E4M3_BLOCK, from the start of a block. */
INLINE void decode_span(bf16 *out, weight_format f, const char *block, int n_cols, size_t ahead)
{
    if (f.element == DTYPE_E4M3) {
        decode_e4m3_block(out, block + coded_lines_at(f, PANEL_WIDTH), n_cols, ahead);
        return;
    }
    for (int column = 0; column < n_cols; column += f.block_cols, block += coded_block_bytes(f, PANEL_WIDTH))
        decode_four_bit_block(out + column * PANEL_WIDTH, f, block, MIN(f.block_cols, n_cols - column),
                              ahead);
}

/* sums = (adds ? sums : 0) + parts * the F32 scale of their column, which lies in its panel at `scales`. */
INLINE void scale_sums(const panel_product *p, const float *parts, const char *scales, size_t panel_bytes,
                       bool adds)
{
    size_t stride = p->sum_stride, n_sums = p->n_rows * stride;
    float *sums = p->sums;
    for (int first = 0; first < p->n_panels * PANEL_WIDTH; first += LANES) {
        floats factors =
            load_scales(DTYPE_F32, scales + first / PANEL_WIDTH * panel_bytes, first % PANEL_WIDTH);
        for (size_t at = first; at < n_sums; at += stride)
            store(sums + at,
                  multiply_add(load(parts + at, LANES), factors, adds ? load(sums + at, LANES) : splat(0)),
                  LANES);
    }
}

INLINE void multiply_spans(const panel_product *p, weight_format f, float *partial)
{
    _Alignas(CACHE_LINE_BYTES) bf16 decoded[STRIP_PANELS * PANEL_WIDTH * E4M3_BLOCK];
    size_t panel_bytes = PANEL_WIDTH * format_row_bytes(f, p->n_in),
           span_bytes = E4M3_BLOCK / f.block_cols * coded_block_bytes(f, PANEL_WIDTH);
    bool is_bare = f.element == DTYPE_E4M3;
    const char *span = (const char *)p->panels + coded_blocks_at(f, PANEL_WIDTH);
    panel_product part = *p;
    part.panels = decoded, part.sums = is_bare ? partial : p->sums, part.streaming = false;
    for (int column = 0; column < p->n_in; column += E4M3_BLOCK, span += span_bytes) {
        part.n_in = MIN(E4M3_BLOCK, p->n_in - column);
        part.rows = (const staged_item *)p->rows + column;
        part.continues = !is_bare && column > 0;
        for (int panel = 0; panel < p->n_panels; panel++)
            decode_span(decoded + panel * PANEL_WIDTH * part.n_in, f, span + panel * panel_bytes, part.n_in,
                        p->n_panels * panel_bytes);
        multiply(&part);
        if (is_bare)
            scale_sums(p, partial, span, panel_bytes, column > 0);
    }
}

/* The two types are those of `f`, as constants. */
INLINE void multiply_format(const panel_product *p, weight_format f, dtype element, dtype scale_type,
                            float *partial)
{
    f.element = element, f.scale_type = scale_type;
    if (element == DTYPE_E4M3 || !multiply_one_row(p, f))
        multiply_spans(p, f, partial);
    if (f.has_row_scales)
        scale_sums(p, p->sums, p->panels, PANEL_WIDTH * format_row_bytes(f, p->n_in), false);
}

static void multiply_coded(const panel_product *p, weight_format f, float *partial)
{
    if (f.element == DTYPE_E4M3)
        multiply_format(p, f, DTYPE_E4M3, DTYPE_F32, partial);
    else if (f.element == DTYPE_U4)
        multiply_format(p, f, DTYPE_U4, DTYPE_BF16, partial);
    else if (f.scale_type == DTYPE_E8M0)
        multiply_format(p, f, DTYPE_E2M1, DTYPE_E8M0, partial);
    else
        multiply_format(p, f, DTYPE_E2M1, DTYPE_E4M3, partial);
}
