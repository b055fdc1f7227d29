/* Sparse attention's indexer: each token picks the cached rows that it will attend to. The conventions and
 * the promise of ops.h hold. Generated, padding and prompt rows are taken alike, and their places are read on
 * the device, so it can run in a graph. */
#pragma once

#include "backend/ops.h"

enum { MAX_INDEX_DIM = 128, MAX_INDEX_HEADS = 256, RANK_ALIGN = 4 };

/* A key's score is the sum over heads of weight * max(q · key, 0). Each row of the batch that sees more than
 * `max_chosen` keys lists the best so many, in order. Ties go to the earlier key, and NaN ranks last. Other
 * rows have no choice to make, and get no list. */
typedef struct {
    paged_kv keys;       /* An FP8 key is one group. */
    const bf16 *q;       /* [n_rows, n_heads, keys.row_width], rows `q_stride` apart */
    const bf16 *weights; /* [n_rows, n_heads], rows `weight_stride` apart */
    int32_t *chosen;     /* [n_rows, max_chosen] */
    uint32_t *scratch;   /* [n_rows, max_keys] */
    int n_rows, n_heads, q_stride, weight_stride, max_chosen;
    int max_keys; /* a multiple of RANK_ALIGN */
    int run_rows; /* how many adjacent rows usually belong to one sequence; only speed depends on it */
} select_rows_op;
