#include "model/model.h"

#include <stdio.h>

#include "base/alloc.h"
#include "base/macros.h"
#include "model/family.h"
#include "model/indexer.h"

/* Beside a layer of its own, MTP joins a token's embedding with the hidden state before it. */
typedef struct {
    const float *embedding_norm, *hidden_norm, *final_norm;
    bf16 *joined; /* [max_rows, embedding | hidden] */
    linear project;
} draft_module;

struct model {
    model_config config;
    workspace ws;
    int n_cached_layers; /* with the MTP layer */
    layer *layers;
    const matrix *embeddings;
    const float *final_norm, *frequencies;
    linear head;
    draft_module draft;
    float *residual, *angles;
    bf16 *hidden;
    page_store store;
};

bool model_has_draft_layer(const model_config *config, const safetensors *files)
{
    char name[64];
    snprintf(name, sizeof name, "model.layers.%d.eh_proj.weight", config->n_layers);
    return config->n_draft_layers > 0 && (!files || safetensors_has(files, name));
}

static void load_buffers(model *m)
{
    workspace *ws = &m->ws;
    const rope_config *rope = &m->config.rope;
    int width = m->config.width;
    ws->in = workspace_rows(ws, "block input", ws->max_rows, width);
    ws->out = workspace_rows(ws, "block output", ws->max_rows, width);
    m->hidden = workspace_rows(ws, "hidden", ws->max_rows, width);
    m->residual = weights_scratch(ws->weights, "residual", sizeof(float) * ws->max_rows * width);
    ws->angles = m->angles =
        weights_scratch(ws->weights, "angles", sizeof(float) * ws->max_rows * 2 * rope->n_pairs);
    float frequencies[MAX_HEAD_DIM / 2];
    CHECK(rope->n_pairs <= (int)COUNT_OF(frequencies));
    rope_frequencies(rope, frequencies);
    m->frequencies = weights_constant(ws->weights, frequencies, rope->n_pairs * sizeof *frequencies);
}

static const matrix *load_vocabulary_matrix(const workspace *ws, const char *name)
{
    matrix *table = weights_matrix(ws->weights, 1, ws->config->vocab, ws->config->width);
    weights_fill(ws->weights, table, 0, 0, name, ws->config->vocab, ws->config->width);
    return table;
}

static void load_head(model *m)
{
    const workspace *ws = &m->ws;
    const matrix *head =
        m->config.tied_embeddings ? m->embeddings : load_vocabulary_matrix(ws, "lm_head.weight");
    float *logits = weights_scratch(ws->weights, "logits", sizeof(float) * ws->max_decode_rows * head->n_out);
    m->head = linear_of(ws, (matmul_op){.weights = head,
                                        .in = m->hidden,
                                        .out = logits,
                                        .f32_out = true,
                                        .n_rows = ws->max_decode_rows,
                                        .in_stride = head->n_in,
                                        .out_stride = head->n_out});
}

static void load_draft_module(model *m)
{
    const workspace *ws = &m->ws;
    draft_module *d = &m->draft;
    int width = m->config.width;
    weights_enter(ws->weights, "model.layers.%d.", m->config.n_layers);
    d->embedding_norm = weights_norm(ws->weights, "enorm.weight", width);
    d->hidden_norm = weights_norm(ws->weights, "hnorm.weight", width);
    d->final_norm = weights_norm(ws->weights, "shared_head.norm.weight", width);
    d->joined = workspace_rows(ws, "joined", ws->max_rows, 2 * width);
    d->project =
        linear_load(ws, (linear_part[]){{"eh_proj", width, false}, {0}}, 2 * width, d->joined, 0, ws->out);
}

static model *load(backend *b, const model_spec *spec, error *err)
{
    model *m = xcalloc(1, sizeof *m);
    m->config = *spec->config;
    m->ws = (workspace){.backend = b,
                        .weights =
                            weights_create(b, spec->files, m->config.fp8_weights ? DTYPE_E4M3 : DTYPE_BF16),
                        .config = &m->config,
                        .max_rows = spec->max_rows,
                        .max_decode_rows = spec->max_decode_rows,
                        .max_context = spec->max_context,
                        .fp8_kv = spec->fp8_kv};
    m->n_cached_layers = m->config.n_layers + spec->drafting;
    m->layers = weights_object(m->ws.weights, m->n_cached_layers * sizeof *m->layers);
    load_buffers(m);
    m->embeddings = load_vocabulary_matrix(&m->ws, "model.embed_tokens.weight");
    m->final_norm = weights_norm(m->ws.weights, "model.norm.weight", m->config.width);
    if (spec->samples)
        load_head(m);
    for (int i = 0; i < m->n_cached_layers; i++)
        m->layers[i] = family_load_layer(&m->ws, i);
    if (spec->drafting)
        load_draft_module(m);
    if (weights_ok(m->ws.weights, err) && (!b || b->finish(b, err)))
        return m;
    model_close(m);
    return NULL;
}

bool model_measure(const model_spec *spec, model_size *size, error *err)
{
    model *m = load(NULL, spec, err);
    if (!m)
        return false;
    const paged_kv *kv = &m->layers[0].attention->cache; /* as in every layer */
    size->bytes = weights_bytes(m->ws.weights);
    size->pages = (page_store){.n_layers = m->n_cached_layers,
                               .layer_page_bytes = (size_t)PAGE_TOKENS * kv_row_bytes(kv)};
    model_close(m);
    return true;
}

model *model_open(backend *b, const model_spec *spec, error *err)
{
    const model_config *c = spec->config;
    backend_limits limits = {
        .max_rows = spec->max_rows,
        .max_decode_rows = MAX(spec->max_decode_rows, c->indexer.n_heads ? INDEXER_ROWS : 0),
        .max_context = spec->max_context,
        .vocab = c->vocab,
        .width = c->width,
        .n_heads = c->n_heads,
        .n_kv_heads = c->n_kv_heads,
        .qk_dim = c->qk_dim,
        .v_dim = c->v_dim,
        .latent_rank = c->kv_rank,
        .rope_dim = c->kv_rank ? 2 * c->rope.n_pairs : 0,
        .n_experts = c->moe.n_experts,
        .n_chosen_experts = c->moe.n_chosen,
        .expert_width = ROUND_UP(c->moe.width, WIDTH_ALIGN),
    };
    return b->prepare(b, &limits, err) ? load(b, spec, err) : NULL;
}

void model_close(model *m)
{
    if (m)
        weights_free(m->ws.weights);
    free(m);
}

void model_use_pages(model *m, const page_store *store)
{
    m->store = *store;
}

bf16 *model_hidden(const model *m)
{
    return m->hidden;
}

float *model_logits(const model *m, int *stride)
{
    *stride = m->head.product.out_stride;
    return m->head.product.out;
}

static void run_norm(const model *m, norm_op op, int n_rows)
{
    op.n_rows = n_rows;
    op.width = op.in_stride = m->config.width;
    op.eps = m->config.norm_eps;
    m->ws.backend->norm(m->ws.backend, &op);
}

/* Adds the last block's output to the residual stream, which `first` starts, and normalises the sum. */
static void add_and_norm(const model *m, bool first, const float *weight, bf16 *out, int n_rows)
{
    run_norm(m,
             (norm_op){.in = m->ws.out,
                       .residual = m->residual,
                       .first = first,
                       .weight = weight,
                       .out = out,
                       .out_stride = m->config.width},
             n_rows);
}

/* Leaves the embeddings where a block leaves its output. */
static void begin_pass(const model *m, const batch *rows, const int32_t *tokens)
{
    backend *b = m->ws.backend;
    const rope_config *rope = &m->config.rope;
    b->rope_angles(b, &(rope_angles_op){rows->positions, m->frequencies, m->angles, batch_rows(rows),
                                        rope->n_pairs, rope->angle_scale});
    b->embed(b, &(embed_op){m->embeddings, tokens, m->ws.out, batch_rows(rows)});
}

static paged_kv store_layer(const model *m, int index, const batch *rows)
{
    const layer *l = &m->layers[index];
    paged_kv kv = l->attention->cache;
    kv.cache = (char *)m->store.base + (size_t)index * m->store.n_pages * m->store.layer_page_bytes;
    kv.positions = rows->positions;
    kv.tables = rows->tables;
    kv.pages = rows->pages;
    add_and_norm(m, index == 0 || index == m->config.n_layers, l->attention_norm, m->ws.in, batch_rows(rows));
    l->attention->store(l->attention, &m->ws, rows, &kv);
    return kv;
}

static void run_layer(const model *m, int index, const batch *rows)
{
    const layer *l = &m->layers[index];
    paged_kv kv = store_layer(m, index, rows);
    l->attention->attend(l->attention, &m->ws, rows, &kv);
    add_and_norm(m, false, l->feed_forward_norm, m->ws.in, batch_rows(rows));
    l->feed_forward->run(l->feed_forward, &m->ws, batch_rows(rows));
}

void model_forward(model *m, const batch *rows, const int32_t *tokens)
{
    begin_pass(m, rows, tokens);
    for (int i = 0; i < m->config.n_layers; i++)
        run_layer(m, i, rows);
    add_and_norm(m, false, m->final_norm, m->hidden, batch_rows(rows));
}

void model_head(model *m, int first_row, int n_rows)
{
    linear head = m->head;
    head.product.in += (size_t)first_row * head.product.in_stride;
    linear_run(&m->ws, &head, n_rows);
}

static void begin_draft_pass(const model *m, const batch *rows, const int32_t *next_tokens,
                             const bf16 *hidden)
{
    const draft_module *d = &m->draft;
    int width = m->config.width, n_rows = batch_rows(rows);
    CHECK(d->joined);
    begin_pass(m, rows, next_tokens);
    run_norm(
        m, (norm_op){.in = m->ws.out, .weight = d->embedding_norm, .out = d->joined, .out_stride = 2 * width},
        n_rows);
    run_norm(
        m,
        (norm_op){.in = hidden, .weight = d->hidden_norm, .out = d->joined + width, .out_stride = 2 * width},
        n_rows);
    linear_run(&m->ws, &d->project, n_rows);
}

void model_store_draft_kv(model *m, const batch *rows, const int32_t *next_tokens)
{
    begin_draft_pass(m, rows, next_tokens, m->hidden);
    store_layer(m, m->config.n_layers, rows);
}

void model_draft(model *m, const batch *rows, const int32_t *next_tokens, const int32_t *hidden_rows)
{
    backend *b = m->ws.backend;
    if (hidden_rows)
        b->copy_rows(b, &(copy_rows_op){.in = m->hidden,
                                        .out = m->ws.in,
                                        .from = hidden_rows,
                                        .n_rows = batch_rows(rows),
                                        .row_bytes = m->config.width * (int)sizeof(bf16)});
    begin_draft_pass(m, rows, next_tokens, hidden_rows ? m->ws.in : m->hidden);
    run_layer(m, m->config.n_layers, rows);
    add_and_norm(m, false, m->draft.final_norm, m->hidden, batch_rows(rows));
}
