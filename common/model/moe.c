/* Routed experts, beside shared ones that act as one dense block. */
#include <stdio.h>

#include "base/macros.h"
#include "model/block.h"

typedef struct {
    feed_forward base;
    const feed_forward *shared;
    moe_route_op route;
    moe_experts_op experts;
} moe;

static void moe_run(const feed_forward *f, const workspace *ws, int n_rows)
{
    const moe *self = (const moe *)f;
    moe_route_op route = self->route;
    moe_experts_op experts = self->experts;
    route.n_rows = experts.n_rows = n_rows;
    ws->backend->moe_route(ws->backend, &route);
    if (self->shared)
        self->shared->run(self->shared, ws, n_rows);
    ws->backend->moe_experts(ws->backend, &experts);
}

static moe_route_op load_router(const workspace *ws)
{
    const moe_config *c = &ws->config->moe;
    size_t n_choices = (size_t)ws->max_rows * c->n_chosen;
    moe_route_op route = {
        .in = ws->in,
        .width = ws->config->width,
        .n_experts = c->n_experts,
        .n_chosen = c->n_chosen,
        .n_groups = c->n_groups,
        .n_kept_groups = c->n_kept_groups,
        .scoring = c->scores == SCORES_SIGMOID ? ROUTE_SIGMOID : ROUTE_SOFTMAX,
        .normalize = c->normalize,
        .scale = c->scale,
    };
    route.ids = weights_scratch(ws->weights, "expert ids", n_choices * sizeof *route.ids);
    route.weights = weights_scratch(ws->weights, "expert weights", n_choices * sizeof *route.weights);
    route.gate = weights_floats(ws->weights, "mlp.gate.weight", c->n_experts, route.width);
    if (c->scores == SCORES_SIGMOID)
        route.bias = weights_floats(ws->weights, "mlp.gate.e_score_correction_bias", 0, c->n_experts);
    return route;
}

typedef struct {
    char text[64];
} expert_name;

static expert_name name_of(int expert, const char *part)
{
    expert_name name;
    snprintf(name.text, sizeof name.text, "mlp.experts.%d.%s_proj.weight", expert, part);
    return name;
}

/* A matrix for each expert, which stacks the `parts` of it. They end with NULL. */
static const matrix *load_experts(const workspace *ws, const char *const *parts, int n_rows, int n_cols)
{
    int n_experts = ws->config->moe.n_experts, padded = ROUND_UP(n_rows, WIDTH_ALIGN), n_parts = 0;
    dtype type = weights_type(ws->weights, name_of(0, parts[0]).text);
    for (; parts[n_parts]; n_parts++)
        for (int expert = 0; expert < n_experts; expert++)
            type = common_matrix_type(type, weights_type(ws->weights, name_of(expert, parts[n_parts]).text));
    matrix *stack = weights_matrix_in(ws->weights, type, n_experts, n_parts * padded, n_cols);
    for (int expert = 0; expert < n_experts; expert++)
        for (int i = 0; i < n_parts; i++)
            weights_fill(ws->weights, stack, expert, i * padded, name_of(expert, parts[i]).text, n_rows,
                         n_cols);
    return stack;
}

const feed_forward *moe_load(const workspace *ws)
{
    const moe_config *c = &ws->config->moe;
    const matrix *gate_up =
        load_experts(ws, (const char *[]){"gate", "up", NULL}, c->width, ws->config->width);
    const matrix *down = load_experts(ws, (const char *[]){"down", NULL}, ws->config->width, c->width);

    moe *self = weights_object(ws->weights, sizeof *self);
    self->base.run = moe_run;
    self->shared = c->n_shared ? mlp_load(ws, "mlp.shared_experts", c->n_shared * c->width, true) : NULL;
    self->route = load_router(ws);
    self->experts = (moe_experts_op){
        .in = ws->in,
        .gate_up = gate_up,
        .down = down,
        .ids = self->route.ids,
        .weights = self->route.weights,
        .shared = self->shared ? ws->out : NULL,
        .out = ws->out,
        .n_chosen = c->n_chosen,
        .independent = self->shared != NULL,
    };
    return &self->base;
}
