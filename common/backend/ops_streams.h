/* A residual of several streams (hyper-connections). The conventions and the promise of ops.h hold. */
#pragma once

#include "backend/ops.h"

enum {
    N_STREAMS = 4,
    STREAM_MIXES = N_STREAMS + N_STREAMS * N_STREAMS, /* a block's gain in each stream, then [from, to] */
    STREAM_WEIGHTS = N_STREAMS + STREAM_MIXES,        /* before those, each stream's share in its input */
};

/* What joins two blocks. In F32:
 *
 * 1. Stream k becomes gain[k] * in + the sum over j of mix[j][k] * stream j, by the row's `mixes`. With
 *    `first` it becomes in + seed k instead, or just `in`. Streams are rounded to BF16, as the published
 *    model keeps them.
 * 2. m = scale * (project · x) / sqrt(mean(x²) + norm_eps) + base, where x is all the streams end to end.
 *    Shares, gains and the matrix each have a scale. A GPU keeps 16 bits of each item of `project`.
 * 3. `out` is the sum over j of (sigmoid(m[j]) + eps) * stream j, normalised as by norm_op.
 * 4. The rest of m gives the next block's `mixes`. A gain is 2 * sigmoid(m). The matrix starts as the softmax
 *    of each of its rows, plus eps. Each of Sinkhorn's `n_rounds` then divides rows (but for the first round)
 *    and columns by their sums + eps.
 *
 * With `last` there is no step 4: `project` and `base` have N_STREAMS rows, and `scale` one item. */
typedef struct {
    const bf16 *in;    /* [n_rows, width] */
    const bf16 *seeds; /* [n_rows, unread | N_STREAMS, width] or NULL */
    bf16 *streams;     /* [n_rows, N_STREAMS, width] */
    float *mixes;      /* [n_rows, STREAM_MIXES] */
    bool first, last;
    const float *project;      /* [STREAM_WEIGHTS, N_STREAMS * width] */
    const float *base, *scale; /* [STREAM_WEIGHTS], [3] */
    const float *norm;         /* [width] */
    bf16 *out;                 /* [n_rows, width]; with `emits_streams`, each row goes on with the streams */
    bool emits_streams;
    coded_rows coded; /* of `out`, as in norm_op */
    int n_rows, width, n_rounds;
    float eps, norm_eps;
} join_streams_op;
