/* The indexer of sparse attention. */
#include "backend/cpu/cpu.h"

enum { DIGIT_BITS = 8, N_DIGITS = 1 << DIGIT_BITS };

static void read_key(const cpu_kernels *k, const paged_kv *keys, const char *row, bf16 *out)
{
    if (kv_is_fp8(keys))
        k->decode_group(out, (const e4m3 *)row, dtype_read(row + keys->fp8.scales_at, DTYPE_F32, 0),
                        keys->row_width);
    else
        memcpy(out, row, keys->row_width * sizeof *out);
}

/* [n_heads, KEY_TILE] products of a row's staged queries with a tile of its keys. */
static const float *multiply_tile(cpu_worker *w, const select_rows_op *op, int row, const void *queries,
                                  int first_key, int n_keys)
{
    const cpu_kernels *k = w->kernels;
    int width = op->keys.row_width, n_padded = ROUND_UP(n_keys, k->panel_width);
    bf16 *keys = worker_scratch(w, SCRATCH_DECODED, KEY_TILE * width, sizeof *keys);
    panels packed = {worker_scratch(w, SCRATCH_KEYS, KEY_TILE * width, sizeof(bf16)), k->panel_width, width};
    float *products = worker_scratch(w, SCRATCH_SUMS, op->n_heads * KEY_TILE, sizeof *products);
    for (int i = 0; i < n_keys; i++)
        read_key(k, &op->keys, kv_row_at(&op->keys, row, first_key + i), keys + i * width);
    memset(keys + n_keys * width, 0, sizeof *keys * (n_padded - n_keys) * width);
    panels_write(&packed, 0, n_padded, 0, width, keys, width);
    k->multiply(&(panel_product){.rows = queries,
                                 .panels = packed.data,
                                 .sums = products,
                                 .n_rows = op->n_heads,
                                 .n_panels = n_padded / k->panel_width,
                                 .n_in = width,
                                 .row_bytes = staged_row_bytes(k, width),
                                 .sum_stride = KEY_TILE});
    return products;
}

static void rank_keys(cpu_worker *w, const select_rows_op *op, int row, int n_keys, uint32_t *ranks)
{
    int width = op->keys.row_width;
    const void *queries = stage_rows(w, op->q + (size_t)row * op->q_stride, NULL, width, op->n_heads, width);
    for (int first = 0; first < n_keys; first += KEY_TILE) {
        int n = MIN(KEY_TILE, n_keys - first);
        const float *products = multiply_tile(w, op, row, queries, first, n);
        float scores[KEY_TILE] = {0};
        for (int head = 0; head < op->n_heads; head++, products += KEY_TILE) {
            float weight = bf16_to_float(op->weights[(size_t)row * op->weight_stride + head]);
            for (int i = 0; i < n; i++)
                scores[i] += weight * (products[i] < 0 ? 0 : products[i]);
        }
        for (int i = 0; i < n; i++)
            ranks[first + i] = float_sort_key(scores[i]);
    }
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
    int n_keys = kv_rows_seen(&op->keys, row), n_ties = op->max_chosen, n_chosen = 0;
    if (n_keys <= op->max_chosen)
        return;
    uint32_t *ranks = op->scratch + (size_t)row * op->max_keys;
    int32_t *chosen = op->chosen + (size_t)row * op->max_chosen;
    rank_keys(w, op, row, n_keys, ranks);
    uint32_t least = least_chosen_rank(ranks, n_keys, &n_ties);
    for (int i = 0; i < n_keys; i++)
        if (ranks[i] > least || (ranks[i] == least && n_ties-- > 0))
            chosen[n_chosen++] = i;
}

void cpu_select_rows(backend *b, const select_rows_op *op)
{
    cpu_run(b, op->n_rows, (size_t)op->max_chosen * op->keys.row_width, select_for_row, op);
}
