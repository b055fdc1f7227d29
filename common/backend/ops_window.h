/* Attention over a window of recent tokens and compressed rows for the rest, and what writes the latter. Rows
 * are taken as in ops_state.h. */
#pragma once

#include "backend/ops_state.h"

enum {
    MAX_POOLED_TOKENS = 128,
    WINDOW_FP8_GROUP = 64, /* channels to a scale, in the FP8 rows that are attended to */
};

/* Each row that is the last token of a compressed row writes it. A channel is the sum, over its tokens, of
 * value * softmax(gate + bias[position % ratio]). The result is normalised, rotated as at its first token
 * (adjacent pairs of the last channels, at angles as in rope_angles_op), and rounded once to BF16, from which
 * FP8 rows are coded.
 *
 * With `overlaps`, values, gates and biases are twice as wide. A row then pools the second halves of its own
 * tokens, and the first halves of the `ratio` tokens before them, if there are any. */
typedef struct {
    row_places at;
    token_ring inputs; /* BF16 */
    int first_column;  /* of the values in a slot; the gates follow them */
    bool overlaps;
    const float *bias; /* [ratio, as wide as the values] */
    const float *norm; /* [out.row_width] */
    const float *frequencies;
    int n_pairs;
    float eps;
    paged_kv out;
} compress_op;

/* All heads attend to the same rows, each both key and value: those of the last `window` tokens, and the
 * compressed ones that the row sees or has chosen. A head's sink adds exp(sink) to its softmax's denominator.
 * The last channels of each result are then rotated back, by the row's own angles. Padding rows get zeros. */
typedef struct {
    row_places at;
    token_ring recent; /* rows like the compressed ones */
    int window;
    paged_kv compressed;   /* with a ratio of 0 there are none, and it only says how rows lie */
    const int32_t *chosen; /* [n_rows, max_chosen] from select_rows_op, or NULL for all */
    int max_chosen;        /* 0 without them */
    const bf16 *q;         /* [n_rows, n_heads, row_width], rows `q_stride` apart */
    const float *sinks;    /* [n_heads] */
    const float *angles;
    bf16 *out; /* [n_rows, n_heads, row_width] */
    int q_stride, n_heads, n_pairs;
    float scale;
} window_attention_op;

PORTABLE int window_n_recent(const window_attention_op *op, int row)
{
    return op->at.positions[row] < op->window ? op->at.positions[row] + 1 : op->window;
}

PORTABLE int window_n_keys(const window_attention_op *op, int row)
{
    int n_seen = op->compressed.ratio ? kv_rows_seen(&op->compressed, row) : 0;
    return window_n_recent(op, row) + (op->chosen && n_seen > op->max_chosen ? op->max_chosen : n_seen);
}

/* A row's keys in their order of summation. */
PORTABLE const char *window_key(const window_attention_op *op, int row, int key)
{
    int index = key - window_n_recent(op, row);
    if (index < 0)
        return ring_read(&op->at, &op->recent, row, op->at.positions[row] + 1 + index);
    return kv_row_at(&op->compressed, row,
                     op->chosen ? op->chosen[(size_t)row * op->max_chosen + index] : index);
}
