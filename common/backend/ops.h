/* The parameters of every operation that a backend provides.
 *
 * Pointers are device pointers unless marked "host". Activations are BF16, sums are F32. Strides count
 * items. Widths and strides of BF16 rows are multiples of 8, and those rows start on 16 bytes. `n_rows`
 * may be 0.
 *
 * The promise: a row's result depends on that row's own inputs alone. It never depends on the number of
 * rows, the row's place among them, their contents (NaN included), the thread count or where pages lie. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "backend/coded_rows.h"
#include "backend/fp8_row.h"
#include "backend/matrix.h"
#include "base/activation.h"
#include "base/dtype.h"
#include "base/random.h"
#include "kv/page.h"

enum {
    NO_POSITION = -1,    /* marks a padding row */
    MAX_GROUP_ROWS = 16, /* a token and its drafts */
    MAX_TOP_LOGPROBS = 20,
    MAX_KV_SPANS = 3,
    ROPE_AXES = 3, /* a token's place in the text, and its row and column in an image */
    MAX_HEAD_DIM = 512,
    MAX_EXPANDED_DIM = 256, /* of the heads of mla_prefill */
    MAX_LATENT_RANK = 512,
    MAX_LATENT_ROPE = 64,
    MAX_EXPERTS = 512,
    MAX_CHOSEN_EXPERTS = 16,
    MAX_ROUTE_PARTS = 4,
};

/* A key that sorts as the number does. NaN comes below everything, and the two zeros are equal. */
PORTABLE uint32_t float_sort_key(float value)
{
    uint32_t bits = float_to_bits(value + 0.0f);
    return isnan(value) ? 0 : bits >> 31 ? ~bits : bits | 0x80000000u;
}

typedef struct {
    const matrix *table;
    const int32_t *tokens; /* [n_rows], each below table->n_out */
    bf16 *out;             /* [n_rows, table->n_in] */
    int n_rows;
} embed_op;

/* x = in, or with `residual`: x = residual = (first ? 0 : residual) + in. Then
 * out = weight * x / sqrt(mean(x²) + eps), rounded once. `out` may be `in`. */
typedef struct {
    const bf16 *in;
    float *residual; /* [n_rows, width] or NULL */
    bool first;
    const float *weight; /* [width] */
    bf16 *out;
    int n_rows, width, in_stride, out_stride;
    float eps;
    coded_rows coded; /* of `out`; it takes a width of whole blocks */
} norm_op;

/* out = in · weightsᵀ. With several matrices (one a head), matrix i reads the columns from
 * i * in_step and writes the columns from i * out_step. */
typedef struct {
    const matrix *weights;
    const bf16 *in;
    void *out;
    bool f32_out; /* else BF16 */
    int n_rows, in_stride, out_stride, in_step, out_step;

    /* Or NULL. Gets what swiglu_op would make of a dense BF16 `out`, which is then scratch. */
    bf16 *activated;
    gated_activation activation;

    /* The codes of `in`, from the operation that wrote it. Several matrices must then be adjacent blocks. */
    coded_rows coded_in;

    /* With this, `activated` is fit only to be the `in` of a product with coded weights and these codes. */
    coded_rows coded_activated;
} matmul_op;

typedef struct {
    bf16 *rows;
    const float *bias; /* [width] */
    int n_rows, width, stride;
} bias_op;

/* out = the activation of gate and up, rounded once. */
typedef struct {
    const bf16 *gate_up; /* [n_rows, gate: width | up: width] */
    bf16 *out;           /* [n_rows, width] */
    int n_rows, width;
    gated_activation activation;
} swiglu_op;

/* out[to[i]] = in[from[i]] for i below n_rows. A NULL list stands for i itself; a negative entry skips i. */
typedef struct {
    const void *in;
    void *out;
    const int32_t *from, *to;
    int n_rows, row_bytes; /* row_bytes is a multiple of 4 */
} copy_rows_op;

/* out = the sum of the parts in their order, in F32, rounded once. */
typedef struct {
    const bf16 *parts; /* [n_parts, n_items] */
    bf16 *out;
    int n_parts, n_items; /* n_items is a multiple of 8 */
    int own_part;         /* which is read from `out` instead */
} sum_parts_op;

PORTABLE const bf16 *sum_part(const sum_parts_op *op, int part)
{
    return part == op->own_part ? op->out : op->parts + (size_t)part * op->n_items;
}

/* The cosine and sine of (float)rope_position * frequency, times `scale`. */
typedef struct {
    const int32_t *positions; /* [n_rows]; padding rows count as position 0 */
    const float *frequencies; /* [n_pairs] */
    float *out;               /* [n_rows, cos: n_pairs | sin: n_pairs] */
    int n_rows, n_pairs;
    float scale;
    const int32_t *shifts; /* [n_rows, ROPE_AXES] from a position to its place on each axis, or NULL */
    int n_row_pairs, n_column_pairs;
} rope_angles_op;

/* Pairs take the axes in turn, until the row and the column have had their numbers. */
PORTABLE int rope_position(const rope_angles_op *op, int row, int pair)
{
    int position = op->positions[row] < 0 ? 0 : op->positions[row], axis = pair % ROPE_AXES;
    if (!op->shifts)
        return position;
    bool has_had = pair / ROPE_AXES >= (axis == 1 ? op->n_row_pairs : op->n_column_pairs);
    return position + op->shifts[row * ROPE_AXES + (has_had ? 0 : axis)];
}

/* One layer's pages, and where each row of a batch stands in them. Position p of row r's sequence is
 * cache row pages[tables[r] + p / PAGE_TOKENS] * PAGE_TOKENS + p % PAGE_TOKENS. Cache rows that a
 * sequence has not written may hold anything, NaN included. */
typedef struct {
    void *cache;              /* [n_pages, PAGE_TOKENS, kv_row_bytes] */
    int row_width;            /* in channels */
    const int32_t *positions; /* [n_rows] */
    const int32_t *tables;    /* [n_rows] */
    const int32_t *pages;
    fp8_row fp8;
    int gap_bytes; /* after each row, for other rows; a multiple of 16, which mla_decode does not take */

    /* Compressed rows, which only ops_window.h and ops_select.h take, each stand for `ratio` tokens. They lie
     * in the page of their last token, and pages are `page_bytes` apart. */
    int ratio, page_bytes;
} paged_kv;

PORTABLE bool kv_is_fp8(const paged_kv *kv)
{
    return kv->fp8.n_coded > 0;
}

/* From one row to the next. */
PORTABLE int kv_row_bytes(const paged_kv *kv)
{
    return (kv_is_fp8(kv) ? kv->fp8.row_bytes : kv->row_width * (int)sizeof(bf16)) + kv->gap_bytes;
}

/* How many cached rows the batch's row `row` sees. */
PORTABLE int kv_rows_seen(const paged_kv *kv, int64_t row)
{
    return (kv->positions[row] + 1) / (kv->ratio ? kv->ratio : 1);
}

/* One of those. Unless rows are compressed, `index` is its position. */
PORTABLE char *kv_row_at(const paged_kv *kv, int64_t row, int index)
{
    int position = kv->ratio ? (index + 1) * kv->ratio - 1 : index, in_page = position % PAGE_TOKENS;
    int64_t page = kv->pages[kv->tables[row] + position / PAGE_TOKENS];
    if (kv->ratio)
        return (char *)kv->cache + page * kv->page_bytes + in_page / kv->ratio * kv_row_bytes(kv);
    return (char *)kv->cache + (page * PAGE_TOKENS + in_page) * kv_row_bytes(kv);
}

enum { NOT_ROTATED = -1, NOT_CACHED = -1 };

/* `n_heads` adjacent heads in each row. Each is normalised, then rotated, then rounded once to BF16. FP8 rows
 * are coded from that result. */
typedef struct {
    bf16 *rows;
    int stride, n_heads, head_dim; /* head_dim is at most MAX_LATENT_RANK */
    const float *norm;             /* [head_dim] RMS weights, or NULL */
    int rotate_from;               /* first of the 2 * n_pairs rotary channels, or NOT_ROTATED */
    int cache_column; /* where the heads go in the cache row; NOT_CACHED rewrites them in place */
} kv_span;

/* The one operation that writes KV. It prepares queries in the same pass. Padding rows write no KV. */
typedef struct {
    paged_kv kv;
    kv_span spans[MAX_KV_SPANS];
    int n_spans, n_rows;
    const float *angles; /* from rope_angles_op */
    int n_pairs;         /* a multiple of 4; each `rotate_from` is one of 8 */
    bool adjacent_pairs; /* rotates channels (2i, 2i + 1), else (i, i + n_pairs) */
    float eps;
} kv_write_op;

/* Consecutive rows that hold consecutive prompt tokens of one sequence. */
typedef struct {
    int32_t first_row, n_rows, first_position, table;
} prompt_chunk;

/* Which groups begin with the same pages: a forest of runs of keys, in which a child continues its parent. It
 * changes no bit. Shared keys are whole pages, which lie before every member's rows, and which the pass does
 * not write. */
enum { MAX_SHARED_DEPTH = 4 };

typedef struct {
    int32_t first_member, n_members, first_key, end_key;
} shared_run;

typedef struct {
    int32_t group;
    int32_t root, n_keys; /* its first run and the end of its last, or zeros */
} shared_member;

typedef struct {
    const shared_member *members; /* [groups' count], each group once; NULL if nothing is shared */
    const shared_run *runs;       /* [groups' count], depth first, and then unused ones of zeros */
} shared_prefixes;

/* Generated rows, in ragged groups. Group i is the rows from starts[i] up to starts[i + 1], which stand at
 * consecutive positions of one sequence, and may end in, or consist of, padding rows. `count` and `max_rows`
 * are bounds, for which a graph may be recorded: unused groups are empty and come last, and rows past
 * starts[count] are padding. */
typedef struct {
    const int32_t *starts; /* [count + 1], from 0; NULL if every group has `max_rows` rows */
    int count, max_rows;
    shared_prefixes shared;
    uint64_t pass; /* or 0. Consecutive operations of one pass have the same rows, and may share a plan. */
} decode_groups;

PORTABLE int group_start(const decode_groups *groups, int group)
{
    return groups->starts ? groups->starts[group] : group * groups->max_rows;
}

/* Causal attention of each row over positions 0 to its own, all read from the pages. A row's bits do not
 * depend on how its prompt was cut into chunks (at any position), nor on the groups.
 *
 * Prefill operations take `chunks`, which list the rows to compute in order. Decode operations take `groups`,
 * and give padding rows zeros. Several groups may belong to one sequence, and then have the same table. Only
 * decode runs in graphs.
 *
 *                     q per head         cache row                          out per head
 *   gqa_*             qk_dim             [K heads | V heads]                v_dim (= qk_dim)
 *   mla_prefill       [nope | rope]      [latent: rank | rope: rope_dim]    v_dim
 *   mla_decode        rank, and q_rope   the same                           v_dim (= rank) */
typedef struct {
    paged_kv kv;
    const bf16 *q; /* [n_rows, n_heads, qk_dim], rows `q_stride` apart */
    bf16 *out;     /* [n_rows, n_heads, v_dim] */
    int n_rows, q_stride, n_heads, n_kv_heads, qk_dim, v_dim;
    float scale;

    const prompt_chunk *chunks, *host_chunks; /* the same list, on the device and on the host */
    int n_chunks;
    decode_groups groups;

    /* gqa_decode: host, or NULL. It is done first, on the same rows and pages, but what it leaves in `q` is
     * undefined. Its spans are the queries, the keys and the values. */
    const kv_write_op *write;

    /* GQA: or 0. A row sees only the last `window` positions, its own among them (sliding-window attention).
     * Entries of the table before the page in which a chunk's or group's first window starts may not be read.
     * Rows from that page on have been written, so they may be weighted by zero. */
    int window;

    /* GQA: [n_heads] or NULL. A scaled score that joins each head's softmax, and has no value. */
    const float *sinks;

    /* GQA: or NULL; [n_rows, n_heads, v_dim], rows `q_stride` apart. Each rounded output is multiplied by the
     * sigmoid of its gate, and rounded again. */
    const bf16 *gates;
    coded_rows coded; /* of `out`, under GQA with a `v_dim` of whole blocks */

    int rope_dim; /* MLA; rank = kv.row_width - rope_dim */
    const matrix
        *expand;        /* mla_prefill: [n_heads * (nope | v_dim), rank]; its products are rounded to BF16 */
    const bf16 *q_rope; /* mla_decode: each head's rotary channels */
    int q_rope_stride, q_rope_step; /* between rows, and between heads */
} attention_op;

/* The first position that the row at `position` sees. */
PORTABLE int window_start(int window, int position)
{
    return window && position >= window ? position + 1 - window : 0;
}

typedef enum {
    ROUTE_SOFTMAX,       /* groups rank by their best score */
    ROUTE_SIGMOID,       /* groups rank by the sum of their two best */
    ROUTE_ROOT_SOFTPLUS, /* sqrt(softplus(logit)); no groups */
} route_scoring;

/* Chooses experts in F32. Groups and experts rank by score + bias, and ties go to the lower index. Weights
 * are the unbiased scores, divided by (their sum + 1e-20) if `normalize`, times `scale`. Ids are valid and
 * distinct even when the input is NaN. With `hashed`, a row's ids are its token's, which may repeat.
 *
 * Logits come in parts, from runs of the row's columns, so that more processors share so small a product. */
typedef struct {
    const float *logits; /* [n_rows, n_parts, part_stride] */
    const float *bias;   /* [n_experts] or NULL */
    int32_t *ids;        /* [n_rows, n_chosen], best first */
    float *weights;      /* [n_rows, n_chosen] */
    int n_rows, n_parts, part_stride, n_experts, n_chosen, n_groups, n_kept_groups;
    route_scoring scoring;
    bool normalize;
    float scale;
    const int32_t *hashed;      /* [vocabulary, n_chosen] or NULL */
    const int32_t *tokens;      /* [n_rows], for `hashed` */
    float *shared_weights;      /* [n_rows] or NULL: the sigmoid of the logit that follows the experts' */
    const float *logit_bias;    /* [n_experts] or NULL; added to the logits */
    const float *expert_scales; /* [n_experts] or NULL; multiplies a chosen expert's weight at the end */
} moe_route_op;

PORTABLE float route_logit(const moe_route_op *op, int64_t row, int index)
{
    const float *parts = op->logits + row * op->n_parts * op->part_stride + index;
    float sum = 0;
    for (int i = 0; i < MAX_ROUTE_PARTS; i++) {
        /* A GPU would wait for each load in turn if it were conditional. */
        float part = parts[i < op->n_parts ? i * op->part_stride : 0];
        sum += i < op->n_parts ? part : 0;
    }
    return sum;
}

/* out = the sum, in order of choice, of weight * down(swiglu(gate_up(in))), plus shared * its weight. The
 * matrices hold the experts from `first_expert` on; a choice of any other adds nothing. Each expert's result
 * is rounded to BF16 before it is weighed. `out` may be `in`. */
typedef struct {
    const bf16 *in;        /* [n_rows, width] */
    const matrix *gate_up; /* n_experts of [gate | up, width] */
    const matrix *down;    /* n_experts of [width, expert width] */
    const int32_t *ids;
    const float *weights;
    const bf16 *shared; /* [n_rows, width] or NULL; may be `out` */
    bf16 *out;
    int n_rows, n_chosen;
    gated_activation activation;
    const float *gate_up_bias, *down_bias; /* [matrices, n_out] or NULL; added to the products' sums */
    int first_expert;
    const float *shared_weights; /* [n_rows], or NULL for 1 */
    coded_rows coded_in;         /* as in matmul_op */

    /* Host, or NULL. It is done next, on the same rows, and its `in` is `out`, which is then scratch. */
    const norm_op *norm;
} moe_experts_op;

/* The last stage of moe_experts_op, with its bits, for results that were computed elsewhere. */
typedef struct {
    const bf16 *const *results; /* [n_rows, n_chosen] addresses of rows; NULL adds nothing */
    const float *weights;
    const bf16 *shared;
    const float *shared_weights;
    bf16 *out;
    int n_rows, n_chosen, width;
} moe_combine_op;

/* Which of `count` matrices holds expert `id`, or -1. */
PORTABLE int held_expert(int id, int first_expert, int count)
{
    return id >= first_expert && id - first_expert < count ? id - first_expert : -1;
}

/* A pool as the transfer sees it: sizes only. */
typedef struct {
    void *base; /* [n_layers, n_pages, layer_page_bytes] */
    int n_layers, n_pages;
    size_t layer_page_bytes; /* a multiple of 16 */
} page_store;

enum { MAX_COLUMN_RUNS = 4, COLUMN_ALIGN = 4 };

typedef struct {
    int at, bytes; /* multiples of COLUMN_ALIGN */
} column_run;

/* Parts of each of the PAGE_TOKENS rows of a piece. With no runs, the whole piece. */
typedef struct {
    int row_bytes, n_runs;
    column_run runs[MAX_COLUMN_RUNS];
} row_columns;

/* When a row's runs, and then the rows, are packed. */
PORTABLE size_t columns_piece_bytes(const row_columns *columns, const page_store *store)
{
    size_t bytes = 0;
    for (int i = 0; i < columns->n_runs; i++)
        bytes += columns->runs[i].bytes;
    return bytes ? PAGE_TOKENS * bytes : store->layer_page_bytes;
}

typedef struct {
    size_t at; /* from the pool's start */
    int bytes; /* a multiple of 16, as `at` is */
} pool_span;

/* Moves pages, or some columns of them, between a pool and a staging buffer. */
typedef struct {
    page_store store;
    const int32_t *pages; /* host, [n_pages] */
    int n_pages;
    void *staging; /* device or pinned host memory, [n_pages, n_layers, columns_piece_bytes] */
    row_columns columns;
    const pool_span *spans; /* host; in the place of pages, and staged end to end */
    int n_spans;
} page_copy_op;

/* A buffer's checksum is the wrapping sum of this over its 64-bit words, so any order of summation agrees. */
PORTABLE uint64_t checksum_word(uint64_t word, uint64_t index)
{
    return random_at(word, index);
}
