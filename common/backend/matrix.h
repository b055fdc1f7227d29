/* Weight matrices, in BF16 or coded, and what fills them.
 *
 * A coded weight is code * scale:
 *
 *   type         a code                              one scale serves         scales are kept as
 *   DTYPE_E4M3   a byte                              128 rows by 128 columns  F32
 *   DTYPE_E2M1   half a byte, the even column low    1 row by 32 columns      E8M0
 *
 * A block's products with the bare codes are summed, and that sum times the scale is added in F32, block
 * after block. A backend that `codes_rows` multiplies by the activations' own codes, as in coded_rows.h, and
 * others by their BF16 values. Each does the same at every row count. E4M3's NaN, which no checkpoint holds,
 * may count as 480. A GPU may round E2M1 weights whose scale is less than 2^-11 of the largest in their row.
 */
#pragma once

#include <stdbool.h>

#include "base/e4m3.h"
#include "base/random.h"

/* Benchmarks fill these structures by position, and leave the last fields zero. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

enum { WIDTH_ALIGN = 8 };

/* `count` matrices, each [n_out, n_in], in a layout that belongs to the backend. */
typedef struct {
    int count, n_out, n_in; /* n_out and n_in are multiples of WIDTH_ALIGN; in E2M1, n_in of 32 */
    void *data;
    dtype type; /* BF16, E4M3 or E2M1. Only `matmul` and `moe_experts` take the last two. */
    bool
        has_offset_blocks; /* for the backend: some tensor was loaded from a row that is no multiple of 128 */
} matrix;

PORTABLE bool matrix_type_is_coded(dtype type)
{
    return type == DTYPE_E4M3 || type == DTYPE_E2M1;
}

PORTABLE int scale_block_rows(dtype type)
{
    return type == DTYPE_E4M3 ? E4M3_BLOCK : 1;
}

PORTABLE int scale_block_cols(dtype type)
{
    return type == DTYPE_E4M3 ? E4M3_BLOCK : E2M1_BLOCK;
}

PORTABLE int scales_in_row(dtype type, int n_cols)
{
    return (n_cols + scale_block_cols(type) - 1) / scale_block_cols(type);
}

PORTABLE dtype kept_scale_type(dtype type)
{
    return type == DTYPE_E4M3 ? DTYPE_F32 : DTYPE_E8M0;
}

/* What a row takes, with scales of its own. A backend may share them between WIDTH_ALIGN rows of E4M3, but
 * no more: the tensors that are stacked in a matrix each start their own blocks. */
PORTABLE size_t matrix_row_bytes(const matrix *m)
{
    size_t n_scales = matrix_type_is_coded(m->type) ? scales_in_row(m->type, m->n_in) : 0;
    return dtype_bytes(m->type, m->n_in) + dtype_bytes(kept_scale_type(m->type), n_scales);
}

/* Fills rows [first_row, first_row + n_rows) of one matrix. Columns past `n_cols` stay zero. `first_row` is
 * a multiple of WIDTH_ALIGN. A BF16 matrix takes BF16, F16 or F32, and rounds. A coded one takes its own
 * type, in blocks that count from the source's first row; the last ones may be partial. */
typedef struct {
    int index, first_row, n_rows, n_cols;
    const void *source; /* host, [n_rows, n_cols], perhaps unaligned, read only during the call */
    dtype type;
    const void *scales; /* likewise, one for each block, row-major */
    dtype scale_type;   /* any that dtype_read takes; E8M0 for E2M1 */
} matrix_rows;

/* `row` counts from the source's first, and `block` along it. */
PORTABLE float matrix_rows_scale(const matrix_rows *rows, int row, int column_block)
{
    size_t first = (size_t)(row / scale_block_rows(rows->type)) * scales_in_row(rows->type, rows->n_cols);
    return dtype_read(rows->scales, rows->scale_type, first + column_block);
}

PORTABLE float matrix_rows_item(const matrix_rows *rows, int row, int column)
{
    float item = dtype_read(rows->source, rows->type, (size_t)row * rows->n_cols + column);
    return matrix_type_is_coded(rows->type)
               ? item * matrix_rows_scale(rows, row, column / scale_block_cols(rows->type))
               : item;
}

/* Item `index` (row-major over the whole stack) of a BF16 matrix filled by `matrix_randomize`. */
PORTABLE bf16 matrix_random_item(uint64_t seed, uint64_t index, float bound)
{
    return bf16_from_float((random_unit(random_at(seed, index)) - 0.5f) * (2 * bound));
}

/* Byte `index` of a coded one's codes, counted likewise. */
PORTABLE uint8_t matrix_random_codes(dtype type, uint64_t seed, uint64_t index)
{
    uint64_t bits = random_at(seed, index);
    return type == DTYPE_E4M3 ? e4m3_from_float((random_unit(bits) - 0.5f) * 896) : (uint8_t)bits;
}

/* Every scale of it. */
PORTABLE float matrix_random_scale(dtype type, float bound)
{
    return type == DTYPE_E4M3 ? bound / 448 : float_from_bits(float_to_bits(bound / 4) & 0x7f800000);
}
