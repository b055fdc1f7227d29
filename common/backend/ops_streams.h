/* A residual of several streams (hyper-connections). The conventions and the promise of ops.h hold. */
#pragma once

#include "backend/ops.h"
#include "backend/scalar.h"

enum {
    N_STREAMS = 4,
    STREAM_MIXES = N_STREAMS + N_STREAMS * N_STREAMS, /* a block's gain in each stream, then [from, to] */
    STREAM_WEIGHTS = N_STREAMS + STREAM_MIXES,        /* before those, each stream's share in its input */
};

/* What joins two blocks. In F32:
 *
 * 1. Stream k becomes gain[k] * in + the sum over j of mix[j][k] * stream j, by the row's `mixes`. With
 *    `first` it becomes in + seed k instead, or just `in`.
 * 2. m = project · x / sqrt(mean(x²) + norm_eps), where x is all the streams end to end.
 * 3. `out` is the sum over j of stream_share(j) * stream j, normalised as by norm_op.
 * 4. The rest of m gives the next block's `mixes`, by stream_mixes. With `last` there is no rest: `project`
 *    and `base` have N_STREAMS rows, and `scale` one item. */
typedef struct {
    const bf16 *in;    /* [n_rows, width] */
    const bf16 *seeds; /* [n_rows, unread | N_STREAMS, width] or NULL */
    float *streams;    /* [n_rows, N_STREAMS, width] */
    float *mixes;      /* [n_rows, STREAM_MIXES] */
    bool first, last;
    const float *project;      /* [STREAM_WEIGHTS, N_STREAMS * width] */
    const float *base, *scale; /* [STREAM_WEIGHTS], [3] */
    const float *norm;         /* [width] */
    bf16 *out;                 /* [n_rows, width]; with `emits_streams`, each row goes on with the streams */
    bool emits_streams;
    int n_rows, width, n_rounds;
    float eps, norm_eps;
} join_streams_op;

PORTABLE float stream_share(const join_streams_op *op, const float *m, int stream)
{
    return sigmoid(op->scale[0] * m[stream] + op->base[stream]) + op->eps;
}

/* Divides each of the matrix's lines, whose items are this far apart, by its sum + eps. */
PORTABLE void stream_balance(float *mix, int apart, float eps)
{
    for (int line = 0; line < N_STREAMS; line++, mix += N_STREAMS / apart) {
        float sum = 0;
        for (int i = 0; i < N_STREAMS; i++)
            sum += mix[i * apart];
        for (int i = 0; i < N_STREAMS; i++)
            mix[i * apart] /= sum + eps;
    }
}

/* Step 4 for one row. Sinkhorn's rounds bring the sums of the matrix's rows and columns near 1. */
PORTABLE void stream_mixes(const join_streams_op *op, const float *m, float *mixes)
{
    float *mix = mixes + N_STREAMS;
    for (int i = 0; i < STREAM_MIXES; i++)
        mixes[i] = op->scale[i < N_STREAMS ? 1 : 2] * m[N_STREAMS + i] + op->base[N_STREAMS + i];
    for (int from = 0; from < N_STREAMS; from++) {
        float *to = mix + from * N_STREAMS, largest = fmaxf(fmaxf(to[0], to[1]), fmaxf(to[2], to[3]));
        for (int k = 0; k < N_STREAMS; k++)
            to[k] = exponential(to[k] - largest);
        mixes[from] = 2 * sigmoid(mixes[from]);
    }
    stream_balance(mix, 1, 0);
    for (int i = 0; i < N_STREAMS * N_STREAMS; i++)
        mix[i] += op->eps;
    for (int round = 0; round < op->n_rounds; round++) {
        if (round > 0)
            stream_balance(mix, 1, op->eps);
        stream_balance(mix, N_STREAMS, op->eps);
    }
}
