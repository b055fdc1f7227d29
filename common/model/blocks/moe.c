/* Routed experts, each in one rank of one owner, beside shared ones that act as one dense block. */
#include <stdio.h>

#include "base/alloc.h"
#include "base/macros.h"
#include "model/blocks/block.h"

typedef struct {
    feed_forward base;
    const feed_forward *shared;
    linear gate;
    moe_route_op route;
    moe_experts_op experts;
    int exchange_layer;
} moe;

static void moe_run(const feed_forward *f, const workspace *ws, int n_rows)
{
    const moe *self = (const moe *)f;
    backend *b = ws->backend;
    moe_route_op route = self->route;
    moe_experts_op experts = self->experts;
    route.n_rows = experts.n_rows = n_rows;
    route.tokens = ws->tokens;
    linear_run(ws, &self->gate, n_rows);
    b->moe_route(b, &route);
    if (ws->exchange)
        exchange_dispatch(ws->exchange, self->exchange_layer, n_rows);
    if (self->shared)
        self->shared->run(self->shared, ws, n_rows);
    if (ws->exchange)
        exchange_combine(ws->exchange, self->exchange_layer, n_rows);
    else if (ws->n_ranks == 1)
        *ws->waiting_experts = experts;
    else
        b->moe_experts(b, &experts);
}

typedef struct {
    char text[64];
} block_name;

static block_name name_in_block(const workspace *ws, const char *rest)
{
    block_name name;
    snprintf(name.text, sizeof name.text, "%s.%s", ws->names->feed_forward, rest);
    return name;
}

/* Within a module that the family may have named, and that is else `usual` in the block. */
static block_name name_in(const workspace *ws, const char *module, const char *usual, const char *rest)
{
    block_name name;
    snprintf(name.text, sizeof name.text, "%.30s.%s", module ? module : name_in_block(ws, usual).text, rest);
    return name;
}

static block_name name_in_router(const workspace *ws, const char *rest)
{
    return name_in(ws, ws->names->router, "gate", rest);
}

static block_name name_in_experts(const workspace *ws, const char *rest)
{
    return name_in(ws, ws->names->experts, "experts", rest);
}

static block_name name_in_expert(const workspace *ws, int expert, const char *part)
{
    char rest[32];
    snprintf(rest, sizeof rest, "%d.%s.weight", expert, part);
    return name_in_experts(ws, rest);
}

static int count_route_parts(int width)
{
    enum { PART_ALIGN = 64, LEAST_COLUMNS = 128 };
    int n_parts = MAX_ROUTE_PARTS;
    while (n_parts > 1 && (width % (n_parts * PART_ALIGN) || width < n_parts * LEAST_COLUMNS))
        n_parts--;
    return n_parts;
}

/* A matrix for each part of the columns, with the gate of the shared expert after those of the others. */
static linear load_gate(const workspace *ws)
{
    const moe_config *c = &ws->config->moe;
    int width = ws->config->width, n_parts = count_route_parts(width);
    int n_logits = c->n_experts + (c->gated_shared_width > 0), n_in = width / n_parts;
    matrix *stack = weights_matrix(ws->weights, n_parts, n_logits, n_in);
    float *rows = weights_room_to_read(ws->weights, (size_t)n_logits * width),
          *part = weights_room_to_read(ws->weights, (size_t)n_logits * n_in);
    bool loading = weights_read(ws->weights, name_in_router(ws, "weight").text, c->n_experts, width, rows);
    if (c->gated_shared_width)
        weights_read(ws->weights, "mlp.shared_expert_gate.weight", 1, width,
                     loading ? rows + (size_t)c->n_experts * width : NULL);
    for (int index = 0; index < n_parts && loading; index++) {
        for (size_t row = 0; row < (size_t)n_logits; row++)
            memcpy(part + row * n_in, rows + row * width + index * n_in, n_in * sizeof *part);
        ws->backend->matrix_load(
            ws->backend, stack,
            &(matrix_rows){
                .index = index, .n_rows = n_logits, .n_cols = n_in, .source = part, .type = DTYPE_F32});
    }
    free(part);
    free(rows);
    int stride = n_parts * stack->n_out;
    return linear_of(ws, (matmul_op){.weights = stack,
                                     .in = ws->in,
                                     .out = weights_scratch(ws->weights, "expert logits",
                                                            sizeof(float) * ws->max_rows * stride),
                                     .f32_out = true,
                                     .n_rows = ws->max_rows,
                                     .in_stride = width,
                                     .out_stride = stride,
                                     .in_step = n_in,
                                     .out_step = stack->n_out});
}

static moe_route_op load_router(const workspace *ws, const matmul_op *gate, bool hashed)
{
    static const route_scoring SCORINGS[] = {[SCORES_SOFTMAX] = ROUTE_SOFTMAX,
                                             [SCORES_SIGMOID] = ROUTE_SIGMOID,
                                             [SCORES_ROOT_SOFTPLUS] = ROUTE_ROOT_SOFTPLUS};
    const moe_config *c = &ws->config->moe;
    size_t n_choices = (size_t)ws->max_rows * c->n_chosen;
    moe_route_op route = {
        .logits = gate->out,
        .n_parts = gate->weights->count,
        .part_stride = gate->out_step,
        .n_experts = c->n_experts,
        .n_chosen = c->n_chosen,
        .n_groups = c->n_groups,
        .n_kept_groups = c->n_kept_groups,
        .scoring = SCORINGS[c->scores],
        .normalize = c->normalize,
        .scale = c->scale,
    };
    route.ids = weights_scratch(ws->weights, "expert ids", n_choices * sizeof *route.ids);
    route.weights = weights_scratch(ws->weights, "expert weights", n_choices * sizeof *route.weights);
    if (c->gated_shared_width)
        route.shared_weights = weights_scratch(ws->weights, "shared weights", ws->max_rows * sizeof(float));
    if (c->biased)
        route.logit_bias = weights_floats(ws->weights, name_in_router(ws, "bias").text, 0, c->n_experts);
    if (hashed)
        route.hashed = weights_ids(ws->weights, name_in_block(ws, "gate.tid2eid").text, ws->config->vocab,
                                   c->n_chosen, c->n_experts);
    else if (c->scores != SCORES_SOFTMAX)
        route.bias =
            weights_floats(ws->weights, name_in_block(ws, ws->names->selection_bias).text, 0, c->n_experts);
    return route;
}

/* A matrix for each of this rank's experts, which stacks `n_parts` of its tensors. */
typedef struct {
    const char *parts[2];
    const char *fused; /* the one tensor that some checkpoints have in the place of all those */
    int n_parts, n_rows, n_cols;
} expert_matrices;

static weight_format expert_format(const workspace *ws, const expert_matrices *e, int expert, int part)
{
    return weights_format_for(ws->weights, name_in_expert(ws, expert, e->parts[part]).text, uncut(e->n_rows),
                              uncut(e->n_cols));
}

/* The format is that of all the layer's experts, so that where one lies changes no bit. */
static const matrix *load_separate(const workspace *ws, const expert_matrices *e, cut own)
{
    int padded = ROUND_UP(e->n_rows, WIDTH_ALIGN);
    weight_format format = expert_format(ws, e, 0, 0);
    for (int i = 1; i < (weights_are_random(ws->weights) ? 1 : own.whole) * e->n_parts; i++)
        format = weights_common_format(format, expert_format(ws, e, i / e->n_parts, i % e->n_parts));
    matrix *stack =
        weights_matrix_in(ws->weights, format, homes_matrices(&ws->homes), e->n_parts * padded, e->n_cols);
    if (weights_are_random(ws->weights)) {
        weights_randomize(ws->weights, stack, name_in_expert(ws, 0, e->parts[0]).text, own.first);
        return stack;
    }
    for (int index = 0; index < own.count; index++)
        for (int i = 0; i < e->n_parts; i++)
            weights_fill(ws->weights, stack, index, i * padded,
                         name_in_expert(ws, own.first + index, e->parts[i]).text, e->n_rows, e->n_cols);
    return stack;
}

/* The rows and columns of a fused tensor that hold one part of one expert. */
static void cut_fused(const workspace *ws, const expert_matrices *e, bool transposed, int expert, int part,
                      cut *rows, cut *cols)
{
    const moe_config *c = &ws->config->moe;
    int n_out = e->n_parts * e->n_rows;
    cut outputs = c->interleaved ? (cut){part, e->n_rows, n_out, e->n_parts}
                                 : (cut){part * e->n_rows, e->n_rows, n_out};
    *rows = transposed ? uncut(e->n_cols) : outputs;
    *cols = transposed ? outputs : uncut(e->n_cols);
    rows->first += expert * rows->whole;
    rows->whole *= c->n_experts;
}

static const matrix *load_fused(const workspace *ws, const expert_matrices *e, cut own, bool transposed)
{
    int padded = ROUND_UP(e->n_rows, WIDTH_ALIGN);
    block_name name = name_in_experts(ws, e->fused);
    weight_format format = FORMAT_BF16;
    cut rows, cols;
    for (int i = 0; i < own.whole * e->n_parts; i++) {
        cut_fused(ws, e, transposed, i / e->n_parts, i % e->n_parts, &rows, &cols);
        weight_format of_part = weights_format_for(ws->weights, name.text, rows, cols);
        format = i ? weights_common_format(format, of_part) : of_part;
    }
    if (transposed && !format_equal(format, FORMAT_FP8))
        format = FORMAT_BF16;
    matrix *stack =
        weights_matrix_in(ws->weights, format, homes_matrices(&ws->homes), e->n_parts * padded, e->n_cols);
    for (int index = 0; index < own.count; index++) {
        for (int i = 0; i < e->n_parts; i++) {
            cut_fused(ws, e, transposed, own.first + index, i, &rows, &cols);
            (transposed ? weights_fill_transposed : weights_fill_cut)(ws->weights, stack, index, i * padded,
                                                                      name.text, rows, cols);
        }
    }
    return stack;
}

/* Of a fused tensor, laid out as the matrices' rows are. */
static const float *load_biases(const workspace *ws, const expert_matrices *e, cut own)
{
    size_t padded = ROUND_UP(e->n_rows, WIDTH_ALIGN), n_out = (size_t)e->n_parts * e->n_rows;
    size_t count = (size_t)homes_matrices(&ws->homes) * e->n_parts * padded;
    float *stored = xcalloc(own.whole * n_out, sizeof *stored), *biases = xcalloc(count, sizeof *biases);
    char rest[32];
    snprintf(rest, sizeof rest, "%s_bias", e->fused);
    weights_read(ws->weights, name_in_experts(ws, rest).text, own.whole, (int)n_out, stored);
    for (size_t i = 0; i < own.count * n_out; i++) {
        size_t at = i % n_out;
        bool alternates = ws->config->moe.interleaved;
        size_t part = alternates ? at % e->n_parts : at / e->n_rows,
               row = alternates ? at / e->n_parts : at % e->n_rows;
        biases[(i / n_out * e->n_parts + part) * padded + row] = stored[own.first * n_out + i];
    }
    const float *loaded = weights_constant(ws->weights, biases, count * sizeof *biases);
    free(stored);
    free(biases);
    return loaded;
}

/* Fused tensors are [experts, out, in] or [experts, in, out]; one of the two shapes always tells which. */
static void load_experts(const workspace *ws, moe_experts_op *op, cut own)
{
    const tensor_names *names = ws->names;
    int width = ws->config->width, inner = ws->config->moe.width;
    expert_matrices up = {{names->gate, names->up}, "gate_up_proj", 2, inner, width},
                    down = {{names->down}, "down_proj", 1, width, inner};
    bool transposed =
        weights_have(ws->weights, name_in_experts(ws, up.fused).text, own.whole * width, 2 * inner) &&
        weights_have(ws->weights, name_in_experts(ws, down.fused).text, own.whole * inner, width);
    bool fused = weights_have_any(ws->weights, name_in_experts(ws, down.fused).text);
    op->gate_up = fused ? load_fused(ws, &up, own, transposed) : load_separate(ws, &up, own);
    op->down = fused ? load_fused(ws, &down, own, transposed) : load_separate(ws, &down, own);
    op->first_expert = own.first;
    if (ws->config->moe.biased) {
        op->gate_up_bias = load_biases(ws, &up, own);
        op->down_bias = load_biases(ws, &down, own);
    }
}

static const feed_forward *load_shared(const workspace *ws)
{
    const moe_config *c = &ws->config->moe;
    if (c->gated_shared_width)
        return mlp_load(ws, "mlp.shared_expert", c->gated_shared_width);
    return c->n_shared ? mlp_load(ws, name_in_block(ws, "shared_experts").text, c->n_shared * c->width)
                       : NULL;
}

/* The dense block runs when a shared expert would, but the experts' rows are apart from its own. */
static void set_beside_dense(const workspace *ws, moe *self)
{
    const model_config *c = ws->config;
    self->shared = mlp_load(ws, ws->names->feed_forward, c->ffn_width);
    self->base.beside.exists = true;
    self->experts.in = self->base.beside.in = workspace_rows(ws, "experts' input", ws->max_rows, c->width);
    self->experts.out = self->base.beside.out = workspace_rows(ws, "experts' output", ws->max_rows, c->width);
    self->experts.coded_in = (coded_rows){0};
    self->gate.product.in = self->base.beside.routed_by =
        workspace_rows(ws, "router's input", ws->max_rows, c->width);
    self->gate.product.coded_in = (coded_rows){0};
    self->route.expert_scales = weights_norm(ws->weights, "router.per_expert_scale", c->moe.n_experts);
}

const feed_forward *moe_load(const workspace *ws, feed_forward_kind kind)
{
    moe *self = weights_object(ws->weights, sizeof *self);
    self->base.run = moe_run;
    self->shared = load_shared(ws);
    self->gate = load_gate(ws);
    self->route = load_router(ws, &self->gate.product, kind == FEED_FORWARD_HASHED_EXPERTS);
    self->experts = (moe_experts_op){
        .in = ws->in,
        .ids = self->route.ids,
        .weights = self->route.weights,
        .shared = self->shared ? ws->out : NULL,
        .out = ws->out,
        .n_chosen = ws->config->moe.n_chosen,
        .shared_weights = self->route.shared_weights,
        .coded_in = ws->coded_in,
        .activation = ws->config->activation,
    };
    if (kind == FEED_FORWARD_DENSE_AND_EXPERTS)
        set_beside_dense(ws, self);
    expert_range own = homes_of(&ws->homes, ws->owner);
    load_experts(ws, &self->experts, (cut){own.first, own.count, ws->config->moe.n_experts});
    if (ws->exchange &&
        (self->exchange_layer = exchange_add_layer(ws->exchange, &self->experts, ws->pass)) < 0)
        weights_fail(ws->weights, "too little memory on %s for the places of experts", ws->backend->name);
    return &self->base;
}
