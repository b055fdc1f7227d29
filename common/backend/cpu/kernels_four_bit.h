/* Four-bit weights: how they are decoded, and one row's product with them. Part of kernels_template.h. */
#pragma once

#include "backend/cpu/coded_panels.h"

INLINE floats load_scales(dtype type, const char *scales, int first)
{
    if (type == DTYPE_F32)
        return (floats)load_words(scales + first * sizeof(float));
    if (type == DTYPE_BF16)
        return load_bf16((const bf16 *)scales + first, LANES);
    words codes = load_bytes(scales + first);
    if (type == DTYPE_E8M0)
        return (floats)(codes << 23);
    /* At the low end of F32's exponent, E4M3's subnormals are those of F32. */
    return (floats)((words)((signed_words)(codes << 24) >> 4) & 0x87f00000) * 0x1p120f;
}

INLINE words load_zeros(weight_format f, const char *block, int first)
{
    return f.has_zeros ? load_bytes(block + coded_zeros_at(f, PANEL_WIDTH) + first)
                       : (words){0} + U4_DEFAULT_ZERO;
}

#ifdef HAS_PAIR_PRODUCTS
/* For one vector of rows in one block. */
typedef struct {
    floats scales, offsets;
} decoder;

INLINE decoder load_decoder(weight_format f, const char *block, int first)
{
    floats scales = load_scales(f.scale_type, block, first);
    return (decoder){.scales = scales, .offsets = -to_floats(load_zeros(f, block, first)) * scales};
}

/* Two inputs' weights, from each word's `i`th byte. Only those of U4 can need rounding. */
INLINE words decode_pair(dtype element, words codes, int i, const decoder *d)
{
    codes >>= 8 * i;
    if (element == DTYPE_E2M1)
        return (words)(e2m1_values(codes) * d->scales) >> 16 | (words)(e2m1_values(codes >> 4) * d->scales);
    return round_to_pairs(multiply_add(u4_values(codes), d->scales, d->offsets),
                          multiply_add(u4_values(codes >> 4), d->scales, d->offsets));
}

INLINE bool multiply_one_row(const panel_product *p, weight_format f)
{
    (void)p, (void)f;
    return false;
}
#else
/* Codes first become levels, a whole vector of bytes at once. E2M1's is 12 plus twice its value. U4's is the
 * code less its zero, which keeps its sign at the top of a word, and so gains a factor of 2^24. */
typedef struct {
    floats factors;
    floats corrections; /* added for E2M1, and times the level for U4 */
    octets zeros;
} decoder;

/* U4 is rounded to BF16 by Veltkamp's splitting: F32 rounds w * 65537 at the eighth bit of w, and taking
 * w * 65536 away again is exact. */
INLINE decoder load_decoder(weight_format f, const char *block, int first)
{
    floats scales = load_scales(f.scale_type, block, first);
    if (f.element == DTYPE_E2M1)
        return (decoder){.factors = scales * 0.5f, .corrections = scales * -6.0f};
    return (decoder){.factors = scales * (65537 * 0x1p-24f),
                     .corrections = scales * (-65536 * 0x1p-24f),
                     .zeros = (octets)(load_zeros(f, block, first) * 0x01010101)};
}

/* Of the even inputs (half 0) or the odd ones. */
INLINE octets decode_levels(dtype element, words codes, int half, const decoder *d)
{
    octets own = (octets)(codes >> 4 * half) & 0x0f;
    return element == DTYPE_E2M1 ? e2m1_levels(own) : own - d->zeros;
}

/* From each word's `i`th level. The low half of each is zero. */
INLINE floats decode_weights(dtype element, octets levels, int i, const decoder *d)
{
    if (element == DTYPE_E2M1)
        return multiply_add(to_floats(move_byte(levels, i, 0)), d->factors, d->corrections);
    floats raised = to_floats(move_byte(levels, i, 3));
    return multiply_add(raised, d->corrections, raised * d->factors);
}

INLINE words decode_pair(dtype element, words codes, int i, const decoder *d)
{
    return (words)decode_weights(element, decode_levels(element, codes, 0, d), i, d) >> 16 |
           (words)decode_weights(element, decode_levels(element, codes, 1, d), i, d);
}

enum { ROW_SUMS = 2 * STRIP_PANELS };

/* Adds the products of CODES_IN_WORD inputs with a line of each of a strip's panels. */
INLINE void add_line(floats sums[ROW_SUMS], const float *in, dtype element, const char *line,
                     size_t panel_bytes, const decoder *decoders)
{
    octets levels[2][ROW_SUMS];
    /* The sums and the levels fill AVX2's registers. If the compiler knew that the decoders stay the same, it
     * would load them once and spill the sums, which halves the speed. */
    __asm__ volatile("" : "+r"(decoders));
    FOR_EACH_CELL(half, 2, v, ROW_SUMS)
    {
        words codes = load_words(line + v / 2 * panel_bytes + v % 2 * sizeof(words));
        levels[half][v] = decode_levels(element, codes, half, &decoders[v]);
    }
    UNROLLED
    for (int i = 0; i < CODES_IN_WORD; i++) {
        __asm__ volatile("" : "+r"(decoders));
        floats input = splat(in[i]);
        UNROLLED
        for (int v = 0; v < ROW_SUMS; v++)
            sums[v] =
                accumulate(input, decode_weights(element, levels[i % 2][v], i / 2, &decoders[v]), sums[v]);
    }
}

/* One row uses each weight once, so it takes them straight from the registers. Each sum is the same chain of
 * additions as in a tile. False unless the product is of one row and a whole strip. */
INLINE bool multiply_one_row(const panel_product *p, weight_format f)
{
    if (p->n_rows != 1 || p->n_panels != STRIP_PANELS)
        return false;
    size_t panel_bytes = PANEL_WIDTH * format_row_bytes(f, p->n_in);
    const char *block = (const char *)p->panels + coded_blocks_at(f, PANEL_WIDTH);
    floats sums[ROW_SUMS] = {0};
    for (const float *in = p->rows, *end = in + p->n_in; in != end;
         block += coded_block_bytes(f, PANEL_WIDTH)) {
        decoder decoders[ROW_SUMS];
        UNROLLED
        for (int v = 0; v < ROW_SUMS; v++)
            decoders[v] = load_decoder(f, block + v / 2 * panel_bytes, v % 2 * LANES);
        const char *line = block + coded_lines_at(f, PANEL_WIDTH);
        for (const float *block_end = in + MIN(f.block_cols, end - in); in != block_end;
             in += CODES_IN_WORD, line += 2 * sizeof(words)) {
            UNROLLED
            for (int panel = 0; panel < STRIP_PANELS; panel++)
                __builtin_prefetch(line + (STRIP_PANELS + panel) * panel_bytes);
            add_line(sums, in, f.element, line, panel_bytes, decoders);
        }
    }
    UNROLLED
    for (int v = 0; v < ROW_SUMS; v++)
        store(p->sums + v * LANES, sums[v], LANES);
    return true;
}
#endif

/* It prefetches `ahead` bytes on. */
INLINE void decode_four_bit_block(bf16 *out, weight_format f, const char *block, int n_cols, size_t ahead)
{
    __builtin_prefetch(block + ahead);
    UNROLLED
    for (int first = 0; first < PANEL_WIDTH; first += LANES) {
        decoder d = load_decoder(f, block, first);
        const char *line = block + coded_lines_at(f, PANEL_WIDTH) + first * sizeof(uint32_t);
        for (int column = 0; column < n_cols; column += CODES_IN_WORD, line += 2 * sizeof(words)) {
            __builtin_prefetch(line + ahead);
            words codes = load_words(line);
            UNROLLED
            for (int i = 0; i < CODES_IN_WORD / 2; i++)
                store_words(out + (column + 2 * i) * PANEL_WIDTH + 2 * first,
                            decode_pair(f.element, codes, i, &d));
        }
    }
}
