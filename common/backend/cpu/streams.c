/* The residual of several streams. */
#include "backend/cpu/cpu.h"

/* Step 1. `x` is working memory for the block's output and the streams as they were. */
static void update_streams(const cpu_kernels *k, const join_streams_op *op, size_t row, float *streams,
                           float *x)
{
    int width = op->width;
    const float *gains = op->mixes + row * STREAM_MIXES, *mix = gains + N_STREAMS;
    k->widen(x, op->in + row * width, width);
    if (!op->first)
        memcpy(x + width, streams, sizeof *x * N_STREAMS * width);
    for (int to = 0; to < N_STREAMS; to++, streams += width) {
        if (op->first && op->seeds)
            k->widen(streams, op->seeds + (row * (1 + N_STREAMS) + 1 + to) * width, width);
        else
            memset(streams, 0, width * sizeof *streams);
        k->add_scaled(streams, x, op->first ? 1 : gains[to], width);
        for (int from = 0; from < N_STREAMS && !op->first; from++)
            k->add_scaled(streams, x + (1 + from) * width, mix[from * N_STREAMS + to], width);
    }
}

static void join_row(cpu_worker *w, const void *job, int row)
{
    const join_streams_op *op = job;
    const cpu_kernels *k = w->kernels;
    int width = op->width, whole = N_STREAMS * width;
    float *x = worker_scratch(w, SCRATCH_ROWS, width + whole, sizeof *x), m[STREAM_WEIGHTS];
    float *streams = op->streams + (size_t)row * whole;
    update_streams(k, op, row, streams, x);

    float inverse_size = 1 / sqrtf(k->dot(streams, streams, whole) / (float)whole + op->norm_eps);
    for (int i = 0; i < (op->last ? N_STREAMS : STREAM_WEIGHTS); i++)
        m[i] = k->dot(op->project + (size_t)i * whole, streams, whole) * inverse_size;
    if (!op->last)
        stream_mixes(op, m, op->mixes + (size_t)row * STREAM_MIXES);

    memset(x, 0, width * sizeof *x);
    for (int i = 0; i < N_STREAMS; i++)
        k->add_scaled(x, streams + i * width, stream_share(op, m, i), width);
    k->rms_norm(x, x, op->norm, op->norm_eps, width);
    bf16 *out = op->out + (size_t)row * (op->emits_streams ? width + whole : width);
    k->narrow(out, x, width);
    if (op->emits_streams)
        k->narrow(out + width, streams, whole);
}

void cpu_join_streams(backend *b, const join_streams_op *op)
{
    cpu_run(b, op->n_rows, (size_t)op->width * STREAM_WEIGHTS / 2, join_row, op);
}
