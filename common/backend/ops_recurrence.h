/* Gated linear attention: a matrix for each head, which every token decays and corrects. Rows are taken as in
 * ops_state.h. */
#pragma once

#include "backend/ops_state.h"
#include "backend/scalar.h"

enum {
    MAX_RECURRENT_DIM = 128,
    MAX_CONV_WIDTH = 4,
    KEYS_IN_SLOT = 8,
    RECURRENT_RING_SLOTS = MAX_CONV_WIDTH + MAX_GROUP_ROWS - 1,
};

#define RECURRENT_LENGTH_EPS 1e-6f

/* A token's inputs are [q heads | k heads | v heads | a | b], the last two with an item for each value head
 * and padded to WIDTH_ALIGN. Value head h reads key head h / (n_value_heads / n_key_heads). In F32:
 *
 * 1. q, k and v become silu of their causal convolution, channel by channel, with zeros before position 0.
 * 2. q and k are divided by sqrt(their sum of squares + RECURRENT_LENGTH_EPS), and q by sqrt(key_dim) too.
 * 3. S = exp(decay * softplus(a + decay_bias)) * S, from zeros at position 0; S += k * (sigmoid(b) * (v -
 * Sᵀk))ᵀ.
 * 4. out = Sᵀq, normalised as by norm_op, times silu(z).
 *
 * The stored S never takes in a draft. It stops at the last row of a run that recurrence_settles, and
 * `settled` counts its tokens. The next pass first repeats those after it, from the ring. */
typedef struct {
    row_places at;
    const prompt_chunk *chunks; /* the runs of prompt rows, counted from the first of those */
    int n_chunks;
    token_ring inputs;        /* BF16 */
    state_slots matrices;     /* F32, [n_value_heads, key_dim / KEYS_IN_SLOT] of [KEYS_IN_SLOT, value_dim] */
    state_slots settled;      /* [n_value_heads], each starting with an int32_t */
    const float *convolution; /* [channels of q, k and v, conv_width], the newest token last */
    const float *decay, *decay_bias; /* [n_value_heads] */
    const float *norm;               /* [value_dim] */
    const bf16 *z;                   /* [n_rows, n_value_heads, value_dim], rows as far apart as the inputs */
    bf16 *out;                       /* [n_rows, n_value_heads, value_dim]; zeros in padding rows */
    int n_key_heads, n_value_heads, key_dim, value_dim, conv_width;
    float eps;
} recurrence_op;

PORTABLE bool recurrence_settles(const row_places *at, int row)
{
    return row >= at->n_decode_rows || row % at->group_rows == 0;
}

/* The first position that a run from `first` must take in. It stays near even if the state is garbage. */
PORTABLE int recurrence_resumes_at(int first, int32_t n_settled)
{
    return n_settled > 0 && n_settled < first && n_settled > first - MAX_GROUP_ROWS ? n_settled : first;
}

/* Where one value head's inputs start in a token's. */
typedef struct {
    int q, k, v, a, b;
} recurrence_columns;

PORTABLE recurrence_columns recurrence_columns_of(const recurrence_op *op, int head)
{
    int q = head / (op->n_value_heads / op->n_key_heads) * op->key_dim, keys = op->n_key_heads * op->key_dim;
    int a = 2 * keys + op->n_value_heads * op->value_dim + head;
    recurrence_columns columns = {q, keys + q, 2 * keys + head * op->value_dim, a,
                                  a + (op->n_value_heads + WIDTH_ALIGN - 1) / WIDTH_ALIGN * WIDTH_ALIGN};
    return columns;
}

/* rows *= sigmoid(gates), rounded once. */
typedef struct {
    bf16 *rows;        /* [n_rows, width] */
    const bf16 *gates; /* [n_rows, width], or with `one_gate` [n_rows, 1]; rows `gate_stride` apart */
    int n_rows, width, gate_stride;
    bool one_gate;
} gate_op;
