/* The layout of coded weights. As in panels.h, rows are cut into panels of `width`. A panel is a run of
 * blocks, one for each scale of a row:
 *
 *     [the scale of each row | lines of 2 * width bytes]
 *
 * A line holds two adjacent inputs' E4M3 codes. In E2M1 those are the low halves of its bytes, and the high
 * halves hold the next two inputs'. Its even bytes belong to the first half of the rows and its odd bytes to
 * the second, so that decoding moves nothing between a vector's lanes. */
#pragma once

#include "backend/matrix.h"

static inline size_t coded_scale_bytes(dtype type, int width)
{
    return dtype_bytes(kept_scale_type(type), width);
}

/* The last block of a panel may be shorter. */
static inline size_t coded_block_bytes(dtype type, int width)
{
    return coded_scale_bytes(type, width) + width * dtype_bytes(type, scale_block_cols(type));
}

typedef struct {
    uint8_t *panel;
    dtype type;
    int width, row; /* the row counts from the panel's first */
} coded_row;

/* Sets the first `n_cols` codes, from a row as checkpoints hold it. */
void coded_row_write(const coded_row *to, const uint8_t *codes, int n_cols);
void coded_row_set_scale(const coded_row *to, int index, float scale);
