/* Attention over a window of recent tokens and a choice of cached rows, and what writes compressed rows. Rows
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

/* All heads attend to the same rows: those of the last `window` tokens, and the cached ones that the row sees
 * or has chosen. A row is the key, and but for its last `rope_dim` channels also the value. Padding rows get
 * zeros. A token's bits may depend on whether it counts as generated.
 *
 * With a window (DeepSeek V4), each head of `q` is first normalised, without weights, and its last channels
 * are rotated, which may overwrite it. Its sink adds exp(sink) to its softmax's denominator. The last
 * channels of its result are rotated back. Without one (V3.2), there is `q_rope` instead, as in mla_decode.
 */
typedef struct {
    row_places at;
    paged_kv cached;       /* with a ratio of 0 there are none, and it only says how rows lie */
    const int32_t *chosen; /* [n_rows, max_chosen] from select_rows_op, or NULL for all */
    int max_chosen;        /* 0 without them */
    bf16 *q;               /* [n_rows, n_heads, sparse_width], rows `q_stride` apart */
    bf16 *out;             /* [n_rows, n_heads, sparse_width] */
    int q_stride, n_heads;
    float scale;

    int window;
    token_ring recent;   /* rows like the cached ones */
    const float *sinks;  /* [n_heads] */
    const float *angles; /* from rope_angles_op, for adjacent pairs */
    int n_pairs;
    float eps;
    coded_rows coded; /* for `out`, as matmul_op's `coded_activated` is for its `activated` */

    const bf16 *q_rope;
    int rope_dim, q_rope_stride, q_rope_step;
} sparse_attention_op;

PORTABLE int sparse_width(const sparse_attention_op *op)
{
    return op->cached.row_width - op->rope_dim;
}

PORTABLE int sparse_n_recent(const sparse_attention_op *op, int row)
{
    return op->at.positions[row] < op->window ? op->at.positions[row] + 1 : op->window;
}

PORTABLE bool sparse_has_list(const sparse_attention_op *op, int row)
{
    return op->chosen && op->at.positions[row] >= (op->max_chosen + 1) * op->cached.ratio - 1;
}

PORTABLE int sparse_n_keys(const sparse_attention_op *op, int row)
{
    int n_seen = op->cached.ratio ? kv_rows_seen(&op->cached, row) : 0;
    return sparse_n_recent(op, row) + (sparse_has_list(op, row) ? op->max_chosen : n_seen);
}

/* A row's keys in their order of summation. */
PORTABLE const char *sparse_key(const sparse_attention_op *op, int row, int key)
{
    int index = key - sparse_n_recent(op, row);
    if (index < 0)
        return ring_read(&op->at, &op->recent, row, op->at.positions[row] + 1 + index);
    return kv_row_at(&op->cached, row,
                     sparse_has_list(op, row) ? op->chosen[(size_t)row * op->max_chosen + index] : index);
}
