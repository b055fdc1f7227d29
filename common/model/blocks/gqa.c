/* Grouped-query attention. A cache row is [K heads | V heads]. */
#include "base/alloc.h"
#include "base/macros.h"
#include "model/blocks/block.h"

typedef struct {
    attention base;
    linear project, output;
    norm_op row_norms[2]; /* of the queries and of the keys, or zeros */
    kv_write_op write;
    attention_op op;
} gqa;

static void project(const gqa *self, const workspace *ws, int n_rows)
{
    linear_run(ws, &self->project, n_rows);
    for (size_t i = 0; i < COUNT_OF(self->row_norms) && self->row_norms[i].width; i++) {
        norm_op norm = self->row_norms[i];
        norm.n_rows = n_rows;
        ws->backend->norm(ws->backend, &norm);
    }
}

static void gqa_store(const attention *a, const workspace *ws, const batch *rows, const paged_kv *kv)
{
    const gqa *self = (const gqa *)a;
    project(self, ws, batch_rows(rows));
    attention_write_kv(ws, rows, kv, self->write);
}

static void gqa_attend(const attention *a, const workspace *ws, const batch *rows, const paged_kv *kv)
{
    const gqa *self = (const gqa *)a;
    kv_write_op write = attention_kv_write(ws, rows, kv, self->write);
    project(self, ws, batch_rows(rows));
    if (rows->n_prompt_rows)
        ws->backend->kv_write(ws->backend, &write);
    if (rows->n_decode_rows) {
        attention_op op = attention_for_decode(ws, rows, kv, self->op);
        op.write = rows->n_prompt_rows ? NULL : &write;
        ws->backend->gqa_decode(ws->backend, &op);
    }
    if (rows->n_prompt_rows) {
        attention_op op = attention_for_prompts(ws, rows, kv, self->op);
        ws->backend->gqa_prefill(ws->backend, &op);
    }
    linear_run(ws, &self->output, batch_rows(rows));
}

/* Of the layer that is being planned or loaded, in the whole model. */
typedef struct {
    int n_kv_heads, dim, window;
    bool keys_are_values;
} head_sizes;

static head_sizes sizes_of(const workspace *ws)
{
    const model_config *c = ws->config;
    if (ws->blocks->slides)
        return (head_sizes){
            .n_kv_heads = c->sliding.n_kv_heads, .dim = c->sliding.head_dim, .window = c->sliding.window};
    return (head_sizes){.n_kv_heads = c->n_kv_heads, .dim = c->qk_dim, .keys_are_values = c->keys_are_values};
}

static paged_kv rows_of(const workspace *ws, int n_kv_heads)
{
    int dim = sizes_of(ws).dim;
    return cache_rows(ws, 2 * n_kv_heads * dim, fp8_row_for_gqa(n_kv_heads, dim));
}

static paged_kv own_rows(const workspace *ws)
{
    return rows_of(ws, workspace_share(ws, sizes_of(ws).n_kv_heads, 1).count);
}

/* Keys, values, and in FP8 the scales of each. */
static row_split split_rows(const workspace *ws)
{
    int n_whole = sizes_of(ws).n_kv_heads, n_own = workspace_share(ws, n_whole, 1).count;
    paged_kv own = own_rows(ws), whole = rows_of(ws, n_whole);
    row_split split = {.own = {.row_bytes = kv_row_bytes(&own), .n_runs = ws->fp8_kv ? 4 : 2},
                       .n_shards = n_whole / n_own,
                       .n_heads = n_whole,
                       .whole_row_bytes = kv_row_bytes(&whole)};
    int head_bytes = ws->fp8_kv ? own.fp8.group_bytes : sizes_of(ws).dim * (int)sizeof(bf16);
    for (int i = 0; i < split.own.n_runs; i++) {
        bool scales = i >= 2;
        int bytes = n_own * (scales ? (int)sizeof(float) : head_bytes);
        split.own.runs[i] =
            (column_run){.at = (scales ? own.fp8.scales_at : 0) + i % 2 * bytes, .bytes = bytes};
    }
    return split;
}

layer_cache gqa_cache(const workspace *ws)
{
    paged_kv rows = own_rows(ws);
    return (layer_cache){
        .row_bytes = kv_row_bytes(&rows), .window = sizes_of(ws).window, .split = split_rows(ws)};
}

/* [q | k | v | gates]. In the checkpoint, each head's gates follow its query. */
static linear load_inputs(const workspace *ws, cut queries, cut keys, cut values, bf16 *out)
{
    const model_config *c = ws->config;
    int dim = sizes_of(ws).dim, n_pieces = c->gated_heads ? queries.count / dim : 1;
    linear_part *parts = xcalloc(2 * n_pieces + 3, sizeof *parts);
    parts[0] = (linear_part){"self_attn.q_proj", queries, c->attention_bias};
    parts[n_pieces] = (linear_part){"self_attn.k_proj", keys, c->attention_bias};
    if (!sizes_of(ws).keys_are_values)
        parts[n_pieces + 1] = (linear_part){"self_attn.v_proj", values, c->attention_bias};
    for (int head = 0; head < n_pieces && c->gated_heads; head++) {
        linear_part *query = &parts[head], *gate = &parts[n_pieces + 2 + head];
        *query = *gate = parts[0];
        query->rows = gate->rows = (cut){2 * (queries.first + head * dim), dim, 2 * queries.whole};
        gate->rows.first += dim;
    }
    linear inputs = linear_load(ws, parts, uncut(c->width), ws->in, 0, out);
    free(parts);
    return inputs;
}

/* This rank's. */
static const float *load_sinks(const workspace *ws)
{
    cut heads = workspace_share(ws, ws->config->n_heads, 1);
    float *whole = xcalloc(heads.whole, sizeof *whole);
    weights_read(ws->weights, "self_attn.sinks", 0, heads.whole, whole);
    const float *sinks = weights_constant(ws->weights, whole + heads.first, heads.count * sizeof *whole);
    free(whole);
    return sinks;
}

static const float *plain_norm(const workspace *ws, int dim)
{
    float ones[MAX_HEAD_DIM];
    for (int i = 0; i < dim; i++)
        ones[i] = 1;
    return weights_constant(ws->weights, ones, dim * sizeof *ones);
}

static norm_op load_row_norm(const workspace *ws, const char *name, bf16 *rows, int width, int stride)
{
    return (norm_op){.in = rows,
                     .out = rows,
                     .weight = workspace_norm(ws, name, width),
                     .width = width,
                     .in_stride = stride,
                     .out_stride = stride,
                     .eps = ws->config->norm_eps};
}

const attention *gqa_load(const workspace *ws)
{
    const model_config *c = ws->config;
    head_sizes sizes = sizes_of(ws);
    int dim = sizes.dim;
    cut queries = workspace_share(ws, c->n_heads, dim), keys = workspace_share(ws, sizes.n_kv_heads, dim);
    /* A norm over all heads needs them all, so every rank then projects them all. */
    cut made_queries = c->row_norms ? uncut(queries.whole) : queries,
        made_keys = c->row_norms ? uncut(keys.whole) : keys;
    int q_width = queries.count, kv_width = keys.count,
        values_at = made_queries.count + (sizes.keys_are_values ? 0 : made_keys.count),
        stride = values_at + kv_width + c->gated_heads * q_width;
    bf16 *qkv = workspace_rows(ws, "qkv", ws->max_rows, stride),
         *made_k = columns_from(qkv, made_queries.count);
    bf16 *q = columns_from(qkv, queries.first - made_queries.first),
         *k = columns_from(made_k, keys.first - made_keys.first);
    bf16 *heads = workspace_rows(ws, "heads", ws->max_rows, q_width);
    const float *q_norm = c->head_norms ? workspace_norm(ws, "self_attn.q_norm.weight", dim) : NULL;
    const float *k_norm = c->head_norms ? workspace_norm(ws, "self_attn.k_norm.weight", dim) : NULL;
    const float *v_norm = c->value_norms ? plain_norm(ws, dim) : NULL;
    linear_part output[] = {{"self_attn.o_proj", uncut(c->width), c->output_bias}, {0}};

    gqa *self = weights_object(ws->weights, sizeof *self);
    self->base = (attention){own_rows(ws), gqa_store, gqa_attend, .attend_stores = true};
    self->project = load_inputs(ws, made_queries, made_keys, keys, qkv);
    if (c->row_norms) {
        self->row_norms[0] = load_row_norm(ws, "self_attn.q_norm.weight", qkv, queries.whole, stride);
        self->row_norms[1] = load_row_norm(ws, "self_attn.k_norm.weight", made_k, keys.whole, stride);
    }
    self->output = linear_load(ws, output, queries, heads, 0, ws->out);
    if (dim % E4M3_BLOCK == 0)
        self->output.product.coded_in = workspace_codes(ws, "head codes", ws->max_rows, q_width);
    self->write = (kv_write_op){
        .spans = {{q, stride, q_width / dim, dim, q_norm, 0, NOT_CACHED},
                  {k, stride, kv_width / dim, dim, k_norm, 0, 0},
                  {columns_from(qkv, values_at), stride, kv_width / dim, dim, v_norm, NOT_ROTATED, kv_width}},
        .n_spans = 3,
        .eps = c->norm_eps,
    };
    if (sizes.window && c->sliding.rope.n_pairs) {
        self->write.angles = ws->sliding_angles;
        self->write.n_pairs = c->sliding.rope.n_pairs;
    }
    self->op = (attention_op){.q = q,
                              .q_stride = stride,
                              .out = heads,
                              .n_kv_heads = kv_width / dim,
                              .window = sizes.window,
                              .sinks = c->attention_sinks ? load_sinks(ws) : NULL,
                              .qk_dim = dim,
                              .v_dim = dim,
                              .gates = c->gated_heads ? columns_from(qkv, q_width + 2 * kv_width) : NULL,
                              .coded = self->output.product.coded_in};
    return &self->base;
}
