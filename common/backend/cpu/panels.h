/* The layout of weights, and of a tile of keys. Rows are cut into panels of `width`, and each panel is
 * stored as [n_in / 2, width, 2], so one load holds two adjacent inputs' weights for many outputs. */
#pragma once

#include "base/dtype.h"

typedef struct {
    bf16 *data;
    int width, n_in;
} panels;

static inline bf16 *panels_at(const panels *p, int panel)
{
    return p->data + (size_t)panel * p->width * p->n_in;
}

/* Writes a block whose place and sizes are multiples of WIDTH_ALIGN. `source` need not be aligned. */
void panels_write(const panels *p, int first_row, int n_rows, int first_col, int n_cols, const void *source,
                  size_t stride);

void panels_read_row(const panels *p, int row, bf16 *out);
