/* Multi-head latent attention. A cache row is [normalised latent | rotated key], shared by all heads.
 * Prompt rows expand it to keys and values; generated rows absorb the expansion into query and result. So do
 * prompt rows for which an indexer chooses, since no two of those attend to the same keys. */
#include "base/alloc.h"
#include "base/macros.h"
#include "model/blocks/indexer.h"

static const float LATENT_NORM_EPS = 1e-6f; /* whatever the config says, as in the reference */

enum { MAX_ABSORBED_ROWS = 1280 }; /* at once: each head of a row grows to a latent */

typedef struct {
    attention base;
    linear project, expand_query, absorb_keys, absorb_values, output;
    norm_op query_norm;
    kv_write_op write;
    attention_op expanded, absorbed;
    const indexer *indexer; /* or NULL */
} mla;

static void mla_store(const attention *a, const workspace *ws, const batch *rows, const paged_kv *kv)
{
    const mla *self = (const mla *)a;
    linear_run(ws, &self->project, batch_rows(rows));
    if (ws->config->q_rank) {
        norm_op norm = self->query_norm;
        norm.n_rows = batch_rows(rows);
        ws->backend->norm(ws->backend, &norm);
        linear_run(ws, &self->expand_query, batch_rows(rows));
    }
    attention_write_kv(ws, rows, kv, self->write);
    if (self->indexer)
        indexer_store(self->indexer, ws, rows, kv);
}

static void attend_to_chosen(const mla *self, const workspace *ws, const batch *rows, const paged_kv *kv,
                             int first_row, const attention_op *dense)
{
    sparse_attention_op op = {.at = {.positions = dense->kv.positions,
                                     .n_rows = dense->n_rows,
                                     .n_decode_rows = first_row < rows->n_decode_rows ? dense->n_rows : 0},
                              .cached = dense->kv,
                              .q = self->absorb_keys.product.out,
                              .out = dense->out,
                              .q_stride = dense->q_stride,
                              .n_heads = dense->n_heads,
                              .scale = dense->scale,
                              .q_rope = dense->q_rope,
                              .rope_dim = dense->rope_dim,
                              .q_rope_stride = dense->q_rope_stride,
                              .q_rope_step = dense->q_rope_step};
    op.cached.ratio = 1;
    op.cached.page_bytes = PAGE_TOKENS * kv_row_bytes(kv);
    indexer_choose(self->indexer, ws, rows, kv, first_row, &op);
    ws->backend->sparse_attention(ws->backend, &op);
}

/* For the pass's rows [first, end), which have one role. Only sparse attention, which takes each row by
 * itself, may need several rounds. */
static void attend_absorbed(const mla *self, const workspace *ws, const batch *rows, const paged_kv *kv,
                            int first, int end)
{
    int most = self->absorb_keys.product.n_rows;
    for (; first < end; first += most) {
        linear keys = self->absorb_keys, values = self->absorb_values;
        attention_op op = attention_for_decode(ws, rows, kv, self->absorbed);
        op.n_rows = MIN(most, end - first);
        op.kv.positions += first;
        op.kv.tables += first;
        op.q_rope += (size_t)first * op.q_rope_stride;
        keys.product.in += (size_t)first * keys.product.in_stride;
        values.product.out = (bf16 *)values.product.out + (size_t)first * values.product.out_stride;
        linear_run(ws, &keys, op.n_rows);
        if (self->indexer)
            attend_to_chosen(self, ws, rows, kv, first, &op);
        else
            ws->backend->mla_decode(ws->backend, &op);
        linear_run(ws, &values, op.n_rows);
    }
}

static void attend_prompts(const mla *self, const workspace *ws, const batch *rows, const paged_kv *kv)
{
    int n_dense = self->indexer ? ws->config->indexer.n_chosen : ws->max_context;
    attention_op op = attention_for_prompts(ws, rows, kv, self->expanded);
    prompt_chunk *dense = xcalloc(rows->n_chunks, sizeof *dense);
    op.host_chunks = dense;
    op.n_chunks = 0;
    int first_absorbed = rows->n_decode_rows;
    for (int i = 0; i < rows->n_chunks; i++) {
        prompt_chunk start = rows->host_chunks[i];
        start.n_rows = MIN(start.n_rows, n_dense - start.first_position);
        if (start.n_rows <= 0)
            continue;
        dense[op.n_chunks++] = start;
        attend_absorbed(self, ws, rows, kv, first_absorbed, rows->n_decode_rows + start.first_row);
        first_absorbed = rows->n_decode_rows + start.first_row + start.n_rows;
    }
    attend_absorbed(self, ws, rows, kv, first_absorbed, batch_rows(rows));
    if (op.n_chunks)
        ws->backend->mla_prefill(ws->backend, &op);
    free(dense);
}

static void mla_attend(const attention *a, const workspace *ws, const batch *rows, const paged_kv *kv)
{
    const mla *self = (const mla *)a;
    attend_absorbed(self, ws, rows, kv, 0, rows->n_decode_rows);
    if (rows->n_prompt_rows)
        attend_prompts(self, ws, rows, kv);
    linear_run(ws, &self->output, batch_rows(rows));
}

typedef struct {
    matrix *expand; /* [n_heads * (nope | v_dim), rank], as published */
    matrix *keys;   /* n_heads of [rank, nope]: each head's key rows, transposed */
    matrix *values; /* n_heads of [v_dim, rank] */
} expansion;

/* In BF16 whatever the checkpoint holds: scales that serve blocks of rows do not survive the split. */
static expansion load_expansion(const workspace *ws, int nope)
{
    const model_config *c = ws->config;
    int rank = c->kv_rank, head_rows = nope + c->v_dim;
    cut own = workspace_share(ws, c->n_heads, head_rows);
    int n_rows = own.count, n_heads = n_rows / head_rows;
    expansion e = {.expand = weights_matrix(ws->weights, 1, n_rows, rank)};
    e.keys = weights_matrix(ws->weights, n_heads, rank, nope);
    e.values = weights_matrix(ws->weights, n_heads, c->v_dim, rank);
    float *published = weights_room_to_read(ws->weights, (size_t)n_rows * rank);
    float *transposed = xcalloc((size_t)rank * nope, sizeof *transposed);
    if (weights_read_rows(ws->weights, "self_attn.kv_b_proj.weight", own, rank, published)) {
        backend *b = ws->backend;
        b->matrix_load(b, e.expand, &(matrix_rows){0, 0, n_rows, rank, published, .type = DTYPE_F32});
        for (int head = 0; head < n_heads; head++) {
            const float *keys = published + (size_t)head * head_rows * rank, *values = keys + nope * rank;
            for (int i = 0; i < nope; i++)
                for (int j = 0; j < rank; j++)
                    transposed[j * nope + i] = keys[i * rank + j];
            b->matrix_load(b, e.keys, &(matrix_rows){head, 0, rank, nope, transposed, .type = DTYPE_F32});
            b->matrix_load(b, e.values, &(matrix_rows){head, 0, c->v_dim, rank, values, .type = DTYPE_F32});
        }
    }
    free(transposed);
    free(published);
    return e;
}

/* Everything up to the KV write. Leaves the queries' place in the first span. */
static void load_projections(const workspace *ws, mla *self, int rope)
{
    const model_config *c = ws->config;
    cut queries = workspace_share(ws, c->n_heads, c->qk_dim);
    int rank = c->kv_rank, q_width = queries.count;
    linear_part query = c->q_rank ? (linear_part){"self_attn.q_a_proj", uncut(c->q_rank), c->attention_bias}
                                  : (linear_part){"self_attn.q_proj", queries, false};
    linear_part inputs[] = {
        query, {"self_attn.kv_a_proj_with_mqa", uncut(rank + rope), c->attention_bias}, {0}};
    int stride = query.rows.count + rank + rope, q_stride = stride;
    bf16 *projected = workspace_rows(ws, "projected", ws->max_rows, stride), *q = projected;
    self->project = linear_load(ws, inputs, uncut(c->width), ws->in, 0, projected);
    if (c->q_rank) {
        q = workspace_rows(ws, "queries", ws->max_rows, q_width);
        q_stride = q_width;
        self->query_norm = (norm_op){.in = projected,
                                     .out = projected,
                                     .width = c->q_rank,
                                     .in_stride = stride,
                                     .out_stride = stride,
                                     .eps = LATENT_NORM_EPS};
        self->query_norm.weight = weights_norm(ws->weights, "self_attn.q_a_layernorm.weight", c->q_rank);
        self->expand_query = linear_load(ws, (linear_part[]){{"self_attn.q_b_proj", queries, false}, {0}},
                                         uncut(c->q_rank), projected, stride, q);
        self->expand_query.product.coded_in = self->query_norm.coded =
            workspace_codes(ws, "query codes", ws->max_rows, c->q_rank);
    }
    const float *latent_norm = weights_norm(ws->weights, "self_attn.kv_a_layernorm.weight", rank);
    self->write = (kv_write_op){
        .spans = {{q, q_stride, q_width / c->qk_dim, c->qk_dim, NULL, c->qk_dim - rope, NOT_CACHED},
                  {columns_from(projected, query.rows.count), stride, 1, rank, latent_norm, NOT_ROTATED, 0},
                  {columns_from(projected, query.rows.count + rank), stride, 1, rope, NULL, 0, rank}},
        .n_spans = 3,
        .adjacent_pairs = c->rope.adjacent_pairs,
        .eps = LATENT_NORM_EPS,
    };
}

static paged_kv latent_rows(const workspace *ws)
{
    int rank = ws->config->kv_rank, rope = 2 * ws->config->rope.n_pairs;
    return cache_rows(ws, rank + rope, fp8_row_for_mla(rank, rope));
}

/* Every rank keeps all of each row, and after it the key of its indexer, if it has one. */
layer_cache mla_cache(const workspace *ws)
{
    paged_kv rows = latent_rows(ws), keys = ws->config->indexer.n_heads && !ws->blocks->borrows_choices
                                                ? indexer_key_rows(ws)
                                                : (paged_kv){0};
    return (layer_cache){.row_bytes = kv_row_bytes(&rows) + kv_row_bytes(&keys)};
}

const attention *mla_load(const workspace *ws)
{
    const model_config *c = ws->config;
    int rank = c->kv_rank, rope = 2 * c->rope.n_pairs, nope = c->qk_dim - rope;
    cut results = workspace_share(ws, c->n_heads, c->v_dim);
    int latent_width = results.count / c->v_dim * rank, heads_width = results.count;
    mla *self = weights_object(ws->weights, sizeof *self);
    self->base = (attention){latent_rows(ws), mla_store, mla_attend};
    load_projections(ws, self, rope);
    int max_absorbed_rows = c->indexer.n_heads ? MIN(MAX_ABSORBED_ROWS, ws->max_rows) : ws->max_decode_rows;
    if (c->indexer.n_heads)
        self->indexer = indexer_load(ws, &self->query_norm, max_absorbed_rows, &self->base.cache);

    bf16 *q = self->write.spans[0].rows;
    int q_stride = self->write.spans[0].stride;
    bf16 *latent_q = workspace_rows(ws, "latent queries", max_absorbed_rows, latent_width);
    bf16 *latent_heads = workspace_rows(ws, "latent heads", max_absorbed_rows, latent_width);
    bf16 *heads = workspace_rows(ws, "heads", ws->max_rows, heads_width);
    expansion e = load_expansion(ws, nope);
    self->expanded = (attention_op){.q = q,
                                    .q_stride = q_stride,
                                    .out = heads,
                                    .qk_dim = c->qk_dim,
                                    .v_dim = c->v_dim,
                                    .rope_dim = rope,
                                    .expand = e.expand};
    self->absorbed = (attention_op){.q = latent_q,
                                    .q_stride = latent_width,
                                    .out = latent_heads,
                                    .qk_dim = rank,
                                    .v_dim = rank,
                                    .rope_dim = rope,
                                    .q_rope = columns_from(q, nope),
                                    .q_rope_stride = q_stride,
                                    .q_rope_step = c->qk_dim};
    self->absorb_keys = linear_of(ws, (matmul_op){.weights = e.keys,
                                                  .in = q,
                                                  .out = latent_q,
                                                  .n_rows = max_absorbed_rows,
                                                  .in_stride = q_stride,
                                                  .out_stride = latent_width,
                                                  .in_step = c->qk_dim,
                                                  .out_step = rank});
    self->absorb_values = linear_of(ws, (matmul_op){.weights = e.values,
                                                    .in = latent_heads,
                                                    .out = heads,
                                                    .n_rows = max_absorbed_rows,
                                                    .in_stride = latent_width,
                                                    .out_stride = heads_width,
                                                    .in_step = rank,
                                                    .out_step = c->v_dim});
    self->output =
        linear_load(ws, (linear_part[]){{"self_attn.o_proj", uncut(c->width), c->output_bias}, {0}}, results,
                    heads, 0, ws->out);
    return &self->base;
}
