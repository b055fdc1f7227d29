/* Sparse attention's indexer: each token picks the cached rows that it will attend to. The conventions and
 * the promise of ops.h hold. Generated, padding and prompt rows are taken alike, and their places are read on
 * the device, so it can run in a graph. */
#pragma once

#include "backend/ops.h"

enum { MAX_INDEX_DIM = 128 };

/* A key's score is the sum over heads of weight * max(q · key, 0). Each row of the batch chooses the best
 * `max_chosen` of the keys that it sees, or all if there are no more, and lists them in order. Ties go to the
 * earlier key, and NaN ranks last. With `out`, it also gets a copy of the cached rows at those places. */
typedef struct {
    paged_kv keys, rows;  /* at the same places. An FP8 key is one group. */
    const bf16 *q;        /* [n_rows, n_heads, keys.row_width], rows `q_stride` apart */
    const bf16 *weights;  /* [n_rows, n_heads], rows `weight_stride` apart */
    void *out;            /* [n_rows, select_pages, PAGE_TOKENS, select_row_bytes] or NULL */
    int32_t *chosen;      /* [n_rows, max_chosen] */
    int32_t *last_chosen; /* [n_rows]: one less than their number, so NO_POSITION for a padding row */
    uint32_t *scratch;    /* [n_rows, max_keys] */
    int n_rows, n_heads, q_stride, weight_stride, max_chosen, max_keys;
} select_rows_op;

PORTABLE int select_pages(const select_rows_op *op)
{
    return (op->max_chosen + PAGE_TOKENS - 1) / PAGE_TOKENS;
}

PORTABLE int select_row_bytes(const select_rows_op *op)
{
    return kv_row_bytes(&op->rows) - op->rows.gap_bytes;
}

PORTABLE char *select_output(const select_rows_op *op, size_t row, int index)
{
    return (char *)op->out + (row * select_pages(op) * PAGE_TOKENS + index) * select_row_bytes(op);
}
