/* Rings, compressed rows, and attention over both. */
#include "backend/cpu/query_block.h"

static void keep_row(cpu_worker *w, const void *job, int row)
{
    (void)w;
    const ring_write_op *op = job;
    const token_ring *ring = &op->ring;
    if (ring_keeps(op, row))
        memcpy(ring_slot(&op->at, ring, row, op->at.positions[row]),
               ring->fresh + (size_t)row * ring->fresh_bytes, ring->slots.slot_bytes);
}

void cpu_ring_write(backend *b, const ring_write_op *op)
{
    cpu_run(b, op->at.n_rows, op->ring.slots.slot_bytes / 16, keep_row, op);
}

static void rotate_pair(float *pair, float cosine, float sine)
{
    float x = pair[0], y = pair[1];
    pair[0] = x * cosine - y * sine;
    pair[1] = y * cosine + x * sine;
}

/* The tokens from `first` to the row's own. */
static void pool_tokens(cpu_worker *w, const compress_op *op, int row, int first, float *pooled)
{
    const cpu_kernels *k = w->kernels;
    int width = op->out.row_width, ratio = op->out.ratio, n_tokens = op->at.positions[row] + 1 - first;
    int n_values = op->overlaps ? 2 * width : width;
    float *values = worker_scratch(w, SCRATCH_ROWS, (size_t)2 * n_tokens * width, sizeof *values);
    float *gates = values + n_tokens * width;
    for (int i = 0; i < n_tokens; i++) {
        int half = op->overlaps && i >= n_tokens - ratio ? width : 0;
        const bf16 *in =
            (const bf16 *)ring_read(&op->at, &op->inputs, row, first + i) + op->first_column + half;
        k->widen(values + i * width, in, width);
        k->widen(gates + i * width, in + n_values, width);
        k->add_scaled(gates + i * width, op->bias + i % ratio * n_values + half, 1, width);
    }
    for (int channel = 0; channel < width; channel++) {
        float weights[MAX_POOLED_TOKENS], items[MAX_POOLED_TOKENS];
        for (int i = 0; i < n_tokens; i++) {
            weights[i] = gates[i * width + channel];
            items[i] = values[i * width + channel];
        }
        float total = k->exponentiate(weights, weights, k->largest(weights, n_tokens), n_tokens);
        pooled[channel] = k->dot(weights, items, n_tokens) / total;
    }
}

static void compress_row(cpu_worker *w, const void *job, int row)
{
    const compress_op *op = job;
    const fp8_row *fp8 = &op->out.fp8;
    int width = op->out.row_width, ratio = op->out.ratio, start = op->at.positions[row] + 1 - ratio;
    if (start < 0 || start % ratio)
        return;
    float pooled[MAX_LATENT_RANK];
    pool_tokens(w, op, row, op->overlaps ? MAX(0, start - ratio) : start, pooled);
    w->kernels->rms_norm(pooled, pooled, op->norm, op->eps, width);
    for (int i = 0; i < op->n_pairs; i++) {
        double angle = (float)start * op->frequencies[i];
        rotate_pair(pooled + width - 2 * (op->n_pairs - i), (float)cos(angle), (float)sin(angle));
    }
    bf16 rounded[MAX_LATENT_RANK];
    char *out = kv_row_at(&op->out, row, start / ratio);
    w->kernels->narrow(rounded, pooled, width);
    fp8_row_store(fp8, out, 0, rounded, fp8->n_coded);
    fp8_row_store(fp8, out, fp8->n_coded, rounded + fp8->n_coded, width - fp8->n_coded);
}

void cpu_compress(backend *b, const compress_op *op)
{
    CHECK(op->out.ratio * (1 + op->overlaps) <= MAX_POOLED_TOKENS && op->out.row_width <= MAX_LATENT_RANK);
    cpu_run(b, op->at.n_rows, (size_t)op->out.row_width * 8, compress_row, op);
}

/* A copy of a row's keys, as the pages of a sequence that has no others. */
static paged_kv gather_keys(cpu_worker *w, const window_attention_op *op, int row, int n_keys)
{
    int n_pages = CEIL_DIV(n_keys, PAGE_TOKENS);
    size_t row_bytes = kv_row_bytes(&op->compressed);
    char *rows = worker_scratch(w, SCRATCH_EXPANDED, (size_t)n_pages * PAGE_TOKENS, row_bytes);
    int32_t *pages = worker_scratch(w, SCRATCH_ROWS, n_pages, sizeof *pages);
    for (int page = 0; page < n_pages; page++)
        pages[page] = page;
    for (int key = 0; key < n_keys; key++)
        memcpy(rows + key * row_bytes, window_key(op, row, key), row_bytes);
    return (paged_kv){
        .cache = rows, .row_width = op->compressed.row_width, .pages = pages, .fp8 = op->compressed.fp8};
}

static void rotate_back(const cpu_kernels *k, const window_attention_op *op, int row, bf16 *head)
{
    const float *cosines = op->angles + (size_t)row * 2 * op->n_pairs, *sines = cosines + op->n_pairs;
    bf16 *rotary = head + op->compressed.row_width - 2 * op->n_pairs;
    float pairs[MAX_HEAD_DIM];
    k->widen(pairs, rotary, 2 * op->n_pairs);
    for (int i = 0; i < op->n_pairs; i++)
        rotate_pair(pairs + 2 * i, cosines[i], -sines[i]);
    k->narrow(rotary, pairs, 2 * op->n_pairs);
}

static void attend_row(cpu_worker *w, const void *job, int row)
{
    const window_attention_op *op = job;
    const cpu_kernels *k = w->kernels;
    int width = op->compressed.row_width, n_keys = window_n_keys(op, row);
    bf16 *out = op->out + (size_t)row * op->n_heads * width;
    if (!n_keys) {
        memset(out, 0, sizeof *out * op->n_heads * width);
        return;
    }
    const bf16 *q = op->q + (size_t)row * op->q_stride;
    attention_op dense = {.kv = gather_keys(w, op, row, n_keys),
                          .q = q,
                          .q_rope = q,
                          .out = out,
                          .n_heads = op->n_heads,
                          .qk_dim = width,
                          .v_dim = width,
                          .scale = op->scale};
    query_block block = {
        &dense, KEYS_LATENT, {.n_rows = 1, .first_position = n_keys - 1}, .n_heads = op->n_heads};
    attention_state state = attention_state_at(
        k, &block, worker_scratch(w, SCRATCH_SOFTMAX, 1, attention_state_bytes(k, &block)));
    query_block_attend(w, &block, 0, query_block_n_tiles(&block), state);
    for (int head = 0; head < op->n_heads; head++)
        state.softmax[head].total += exponential(op->sinks[head] - state.softmax[head].largest);
    query_block_emit(k, &block, state);
    for (int head = 0; head < op->n_heads; head++)
        rotate_back(k, op, row, out + head * width);
}

void cpu_window_attention(backend *b, const window_attention_op *op)
{
    cpu_run(b, op->at.n_rows, (size_t)(op->n_heads + 4) * op->window * op->compressed.row_width / 24,
            attend_row, op);
}
