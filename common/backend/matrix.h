/* Weight matrices, in BF16 or coded, and what fills them. base/weight_format.h lists the formats.
 *
 * With `fp8_inputs`, a block's products with the bare codes are summed, and that sum times the scale is added
 * in F32, block after block. A backend that `codes_rows` multiplies by the activations' own codes, as in
 * coded_rows.h, and others by their BF16 values. E4M3's NaN, which no checkpoint holds, may count as 480. A
 * GPU may round E2M1 weights whose scale is less than 2^-11 of the largest in their row.
 *
 * Without it, a weight is bf16((code - zero) * scale), and is multiplied like any BF16 weight. The zero of
 * E2M1 is 0, and that of U4 is U4_DEFAULT_ZERO unless the format `has_zeros`. A CPU may round U4's weights
 * more coarsely where a scale is below 2^-118, and overflow above 2^111.
 *
 * A row scale multiplies the finished F32 sum. A backend does the same at every row count. */
#pragma once

#include "base/e4m3.h"
#include "base/random.h"
#include "base/weight_format.h"

/* Benchmarks fill these structures by position, and leave the last fields zero. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

enum { WIDTH_ALIGN = 8 };

/* `count` matrices, each [n_out, n_in], in a layout that belongs to the backend. */
typedef struct {
    int count, n_out, n_in; /* n_out and n_in are multiples of WIDTH_ALIGN; in four bits, n_in of 32 */
    void *data;
    weight_format format;   /* Only `matmul` and `moe_experts` take coded ones. */
    bool has_offset_blocks; /* for the backend: a tensor was loaded from a row that is no multiple of 128 */
} matrix;

/* A backend may share scales between WIDTH_ALIGN rows of E4M3, but no more: the tensors that are stacked in a
 * matrix each start their own blocks. */
PORTABLE size_t matrix_row_bytes(const matrix *m)
{
    return format_row_bytes(m->format, m->n_in);
}

/* Fills rows [first_row, first_row + n_rows) of one matrix. Columns past `n_cols` stay zero; in U4 there are
 * none. `first_row` is a multiple of WIDTH_ALIGN. A BF16 matrix takes BF16, F16 or F32, and rounds. A coded
 * one takes its own element, four-bit ones with the even column low, in its own blocks. These count from the
 * source's first row, and the last ones may be partial.
 *
 * All arrays are on the host, row-major, perhaps unaligned, and read only during the call. */
typedef struct {
    int index, first_row, n_rows, n_cols;
    const void *source; /* [n_rows, n_cols] */
    dtype type;
    const void *scales;     /* one for each block */
    dtype scale_type;       /* the format's; if that is F32, any that dtype_read takes */
    const uint8_t *zeros;   /* if the format has them: one for each block, below 16 */
    const void *row_scales; /* if the format has them: [n_rows] in F32 */
} matrix_rows;

/* Of a scale and its zero. `row` counts from the source's first, and `column_block` along it. */
PORTABLE size_t matrix_rows_block(weight_format f, const matrix_rows *rows, int row, int column_block)
{
    return (size_t)(row / f.block_rows) * scales_in_row(f, rows->n_cols) + column_block;
}

PORTABLE float matrix_rows_scale(weight_format f, const matrix_rows *rows, int row, int column_block)
{
    return dtype_read(rows->scales, rows->scale_type, matrix_rows_block(f, rows, row, column_block));
}

PORTABLE int matrix_rows_zero(weight_format f, const matrix_rows *rows, int row, int column_block)
{
    return f.has_zeros             ? rows->zeros[matrix_rows_block(f, rows, row, column_block)]
           : f.element == DTYPE_U4 ? U4_DEFAULT_ZERO
                                   : 0;
}

PORTABLE float matrix_rows_row_scale(weight_format f, const matrix_rows *rows, int row)
{
    return f.has_row_scales ? dtype_read(rows->row_scales, DTYPE_F32, row) : 1;
}

/* Not rounded to BF16. */
PORTABLE float matrix_rows_item(weight_format f, const matrix_rows *rows, int row, int column)
{
    float item = dtype_read(rows->source, rows->type, (size_t)row * rows->n_cols + column);
    if (!format_is_coded(f))
        return item;
    int across = column / f.block_cols;
    return (item - (float)matrix_rows_zero(f, rows, row, across)) * matrix_rows_scale(f, rows, row, across) *
           matrix_rows_row_scale(f, rows, row);
}

/* Item `index` (row-major over the whole stack) of a BF16 matrix filled by `matrix_randomize`. */
PORTABLE bf16 matrix_random_item(uint64_t seed, uint64_t index, float bound)
{
    return bf16_from_float((random_unit(random_at(seed, index)) - 0.5f) * (2 * bound));
}

/* Byte `index` of a coded one's codes, counted likewise. Its zeros are all U4_DEFAULT_ZERO. */
PORTABLE uint8_t matrix_random_codes(dtype element, uint64_t seed, uint64_t index)
{
    uint64_t bits = random_at(seed, index);
    if (element == DTYPE_U4) /* from 1 to 15, so that the mean weight is 0 */
        return (uint8_t)(0x11 + (uint32_t)bits % 15 + (uint32_t)(bits >> 32) % 15 * 16);
    return element == DTYPE_E4M3 ? e4m3_from_float((random_unit(bits) - 0.5f) * 896) : (uint8_t)bits;
}

/* Every row scale of it, if it has them, and else every block's scale. */
PORTABLE float matrix_random_row_scale(weight_format f, float bound)
{
    return f.element == DTYPE_E4M3 ? bound / 448
           : f.element == DTYPE_U4 ? bf16_to_float(bf16_from_float(bound / 7))
                                   : float_from_bits(float_to_bits(bound / 4) & 0x7f800000);
}

/* Every block's scale. */
PORTABLE float matrix_random_scale(weight_format f, float bound)
{
    return f.has_row_scales ? 1 : matrix_random_row_scale(f, bound);
}
