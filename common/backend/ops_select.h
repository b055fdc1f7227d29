/* Sparse attention's indexer: each token picks the cached rows that it will attend to. The conventions and
 * the promise of ops.h hold. Generated, padding and prompt rows are taken alike, and their places are read on
 * the device, so it can run in a graph. */
#pragma once

#include "backend/ops.h"

/* Where the rows of a pass stand, as in paged_kv, among pages that may hold several kinds of row. */
typedef struct {
    char *pool;
    size_t page_bytes;
    const int32_t *positions, *tables, *pages;
    int n_rows;
} row_places;

/* One kind of cached row, each standing for `ratio` tokens. Row j lies in the page of its last token,
 * (j + 1) * ratio - 1, which is the first to see it. */
typedef struct {
    size_t offset; /* in each page */
    int ratio;     /* divides PAGE_TOKENS, or is a multiple of it; 0 if there are no such rows */
    int width;     /* at most MAX_LATENT_RANK */
    fp8_row fp8;
} compressed_rows;

PORTABLE int compressed_row_bytes(const compressed_rows *rows)
{
    return rows->fp8.n_coded ? rows->fp8.row_bytes : rows->width * (int)sizeof(bf16);
}

/* None for a padding row. */
PORTABLE int compressed_rows_seen(const row_places *at, const compressed_rows *rows, int row)
{
    return rows->ratio ? (at->positions[row] + 1) / rows->ratio : 0;
}

PORTABLE char *compressed_row(const row_places *at, const compressed_rows *rows, int row, int index)
{
    int last = (index + 1) * rows->ratio - 1;
    return at->pool + at->pages[at->tables[row] + last / PAGE_TOKENS] * at->page_bytes + rows->offset +
           (size_t)(last % PAGE_TOKENS / rows->ratio) * compressed_row_bytes(rows);
}

/* A key's score is the sum over heads of weight * max(q · key, 0). Each row lists the `max_chosen` best keys
 * that it sees, or all if it sees no more, by rising index. Ties go to the lower index. The list is valid
 * even when scores are NaN, and the entries after it are left alone. */
typedef struct {
    row_places at;
    compressed_rows keys;
    const bf16 *q;       /* [n_rows, n_heads, keys.width], rows `q_stride` apart */
    const bf16 *weights; /* [n_rows, n_heads], rows `weight_stride` apart */
    int32_t *chosen;     /* [n_rows, max_chosen] */
    int n_heads, q_stride, weight_stride, max_chosen;
} select_rows_op;

/* Orders as the scores do, with both zeros equal and NaN below all. */
PORTABLE uint32_t select_rank(float score)
{
    uint32_t bits = float_to_bits(score), size = bits & 0x7fffffff;
    return size > 0x7f800000 ? 0 : bits >> 31 ? 0x80000000 - size : 0x80000000 + size;
}
