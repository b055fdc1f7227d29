/* The indexer of sparse attention. */
#include "backend/cpu/cpu.h"

enum { DIGIT_BITS = 8, N_DIGITS = 1 << DIGIT_BITS };

static void read_key(const cpu_kernels *k, const compressed_rows *form, const char *row, bf16 *out)
{
    const fp8_row *f = &form->fp8;
    for (int column = 0, group = 0; column < f->n_coded; column += f->group_width, group++)
        k->decode_group(out + column, (const e4m3 *)row + group * f->group_bytes,
                        dtype_read(row + f->scales_at, DTYPE_F32, group),
                        MIN(f->group_width, f->n_coded - column));
    memcpy(out + f->n_coded, row + f->plain_at, (form->width - f->n_coded) * sizeof *out);
}

const bf16 *score_scattered_keys(cpu_worker *w, const compressed_rows *form, const char *const *keys,
                                 int n_keys, const void *queries, int n_queries, float *scores)
{
    const cpu_kernels *k = w->kernels;
    int width = form->width, n_padded = ROUND_UP(n_keys, k->panel_width);
    bf16 *rows = worker_scratch(w, SCRATCH_DECODED, KEY_TILE * width, sizeof *rows);
    panels packed = {worker_scratch(w, SCRATCH_KEYS, KEY_TILE * width, sizeof(bf16)), k->panel_width, width};
    for (int i = 0; i < n_keys; i++)
        read_key(k, form, keys[i], rows + i * width);
    memset(rows + n_keys * width, 0, sizeof *rows * (n_padded - n_keys) * width);
    panels_write(&packed, 0, n_padded, 0, width, rows, width);
    k->multiply(&(panel_product){.rows = queries,
                                 .panels = packed.data,
                                 .sums = scores,
                                 .n_rows = n_queries,
                                 .n_panels = n_padded / k->panel_width,
                                 .n_in = width,
                                 .row_bytes = staged_row_bytes(k, width),
                                 .sum_stride = KEY_TILE});
    return rows;
}

static void rank_tile(cpu_worker *w, const select_rows_op *op, int row, const void *queries, int first_key,
                      int n_keys, uint32_t *ranks)
{
    const char *keys[KEY_TILE];
    for (int i = 0; i < n_keys; i++)
        keys[i] = compressed_row(&op->at, &op->keys, row, first_key + i);
    float *products = worker_scratch(w, SCRATCH_SUMS, op->n_heads * KEY_TILE, sizeof *products);
    score_scattered_keys(w, &op->keys, keys, n_keys, queries, op->n_heads, products);
    float scores[KEY_TILE] = {0};
    for (int head = 0; head < op->n_heads; head++, products += KEY_TILE) {
        float weight = bf16_to_float(op->weights[(size_t)row * op->weight_stride + head]);
        for (int i = 0; i < n_keys; i++)
            scores[i] += weight * (products[i] < 0 ? 0 : products[i]);
    }
    for (int i = 0; i < n_keys; i++)
        ranks[first_key + i] = select_rank(scores[i]);
}

/* The least of the `*n_wanted` highest ranks, digit by digit. Leaves how many of those equal it. */
static uint32_t least_chosen_rank(const uint32_t *ranks, int n, int *n_wanted)
{
    uint32_t least = 0, known = 0;
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        int counts[N_DIGITS] = {0};
        for (int i = 0; i < n; i++)
            counts[(ranks[i] >> shift) % N_DIGITS] += (ranks[i] & known) == least;
        uint32_t digit = N_DIGITS - 1;
        while (digit > 0 && counts[digit] < *n_wanted)
            *n_wanted -= counts[digit--];
        least |= digit << shift;
        known |= (N_DIGITS - 1u) << shift;
    }
    return least;
}

static void select_for_row(cpu_worker *w, const void *job, int row)
{
    const select_rows_op *op = job;
    int32_t *chosen = op->chosen + (size_t)row * op->max_chosen;
    int n_keys = compressed_rows_seen(&op->at, &op->keys, row), width = op->keys.width;
    if (n_keys <= op->max_chosen) {
        for (int i = 0; i < n_keys; i++)
            chosen[i] = i;
        return;
    }
    uint32_t *ranks = worker_scratch(w, SCRATCH_SOFTMAX, n_keys, sizeof *ranks);
    const void *queries = stage_rows(w, op->q + (size_t)row * op->q_stride, NULL, width, op->n_heads, width);
    for (int first = 0; first < n_keys; first += KEY_TILE)
        rank_tile(w, op, row, queries, first, MIN(KEY_TILE, n_keys - first), ranks);
    int n_ties = op->max_chosen;
    uint32_t least = least_chosen_rank(ranks, n_keys, &n_ties);
    for (int i = 0; i < n_keys; i++)
        if (ranks[i] > least || (ranks[i] == least && n_ties-- > 0))
            *chosen++ = i;
}

void cpu_select_rows(backend *b, const select_rows_op *op)
{
    cpu_run(b, op->at.n_rows, (size_t)op->max_chosen * op->keys.width, select_for_row, op);
}
