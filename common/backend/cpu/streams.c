/* The residual of several streams. */
#include "backend/cpu/cpu.h"
#include "backend/scalar.h"

static float stream_share(const join_streams_op *op, const float *m, int stream)
{
    return sigmoid(op->scale[0] * m[stream] + op->base[stream]) + op->eps;
}

/* Divides each of the matrix's lines, whose items are this far apart, by its sum + eps. */
static void stream_balance(float *mix, int apart, float eps)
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
static void stream_mixes(const join_streams_op *op, const float *m, float *mixes)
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

/* Step 1. `x` is working memory for the block's output and the streams as they were. */
static void update_streams(const cpu_kernels *k, const join_streams_op *op, size_t row, float *streams,
                           float *x)
{
    int width = op->width;
    const float *gains = op->mixes + row * STREAM_MIXES, *mix = gains + N_STREAMS;
    k->widen(x, op->in + row * width, width);
    if (!op->first)
        k->widen(x + width, op->streams + row * N_STREAMS * width, N_STREAMS * width);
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
    float *x = worker_scratch(w, SCRATCH_ROWS, width + 2 * whole, sizeof *x), m[STREAM_WEIGHTS];
    float *streams = x + width + whole;
    bf16 *kept = op->streams + (size_t)row * whole;
    update_streams(k, op, row, streams, x);
    k->narrow(kept, streams, whole);
    k->widen(streams, kept, whole);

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
        memcpy(out + width, kept, whole * sizeof *out);
}

void cpu_join_streams(backend *b, const join_streams_op *op)
{
    cpu_run(b, op->n_rows, (size_t)op->width * STREAM_WEIGHTS / 2, join_row, op);
}
