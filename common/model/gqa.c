/* Grouped-query attention. A cache row is [K heads | V heads]. */
#include "model/block.h"

typedef struct {
    attention base;
    linear project, output;
    kv_write_op write;
    attention_op op;
} gqa;

static void gqa_store(const attention *a, const workspace *ws, const batch *rows, const paged_kv *kv)
{
    const gqa *self = (const gqa *)a;
    linear_run(ws, &self->project, batch_rows(rows));
    attention_write_kv(ws, rows, kv, self->write);
}

static void gqa_attend(const attention *a, const workspace *ws, const batch *rows, const paged_kv *kv)
{
    const gqa *self = (const gqa *)a;
    if (rows->n_decode_rows) {
        attention_op op = attention_for_decode(ws, rows, kv, self->op);
        ws->backend->gqa_decode(ws->backend, &op);
    }
    if (rows->n_prompt_rows) {
        attention_op op = attention_for_prompts(ws, rows, kv, self->op);
        ws->backend->gqa_prefill(ws->backend, &op);
    }
    linear_run(ws, &self->output, batch_rows(rows));
}

const attention *gqa_load(const workspace *ws)
{
    const model_config *c = ws->config;
    int dim = c->qk_dim, q_width = c->n_heads * dim, kv_width = c->n_kv_heads * dim,
        stride = q_width + 2 * kv_width;
    bool biased = c->attention_bias;
    bf16 *qkv = workspace_rows(ws, "qkv", ws->max_rows, stride);
    bf16 *heads = workspace_rows(ws, "heads", ws->max_rows, q_width);
    const float *q_norm = c->head_norms ? weights_norm(ws->weights, "self_attn.q_norm.weight", dim) : NULL;
    const float *k_norm = c->head_norms ? weights_norm(ws->weights, "self_attn.k_norm.weight", dim) : NULL;
    linear_part inputs[] = {{"self_attn.q_proj", q_width, biased},
                            {"self_attn.k_proj", kv_width, biased},
                            {"self_attn.v_proj", kv_width, biased},
                            {0}};
    linear_part output[] = {{"self_attn.o_proj", c->width, c->output_bias}, {0}};

    gqa *self = weights_object(ws->weights, sizeof *self);
    self->base =
        (attention){cache_rows(ws, 2 * kv_width, fp8_row_for_gqa(c->n_kv_heads, dim)), gqa_store, gqa_attend};
    self->project = linear_load(ws, inputs, c->width, ws->in, 0, qkv);
    self->output = linear_load(ws, output, q_width, heads, 0, ws->out);
    self->write = (kv_write_op){
        .spans = {{qkv, stride, c->n_heads, dim, q_norm, 0, NOT_CACHED},
                  {columns_from(qkv, q_width), stride, c->n_kv_heads, dim, k_norm, 0, 0},
                  {columns_from(qkv, q_width + kv_width), stride, c->n_kv_heads, dim, NULL, NOT_ROTATED,
                   kv_width}},
        .n_spans = 3,
        .eps = c->norm_eps,
    };
    self->op = (attention_op){.q = qkv, .q_stride = stride, .out = heads, .qk_dim = dim, .v_dim = dim};
    return &self->base;
}
