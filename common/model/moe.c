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
    if (self->shared)
        self->shared->run(self->shared, ws, n_rows);
    ws->backend->moe_route(ws->backend, &route);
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
        .scoring = c->sigmoid ? ROUTE_SIGMOID : ROUTE_SOFTMAX,
        .normalize = c->normalize,
        .scale = c->scale,
    };
    route.ids = weights_scratch(ws->weights, "expert ids", n_choices * sizeof *route.ids);
    route.weights = weights_scratch(ws->weights, "expert weights", n_choices * sizeof *route.weights);
    route.gate = weights_floats(ws->weights, "mlp.gate.weight", c->n_experts, route.width);
    if (c->sigmoid)
        route.bias = weights_floats(ws->weights, "mlp.gate.e_score_correction_bias", 0, c->n_experts);
    return route;
}

static void load_expert_part(const workspace *ws, matrix *stack, int expert, int first_row, const char *part,
                             int n_rows, int n_cols)
{
    char name[64];
    snprintf(name, sizeof name, "mlp.experts.%d.%s_proj.weight", expert, part);
    weights_fill(ws->weights, stack, expert, first_row, name, n_rows, n_cols);
}

const feed_forward *moe_load(const workspace *ws)
{
    const moe_config *c = &ws->config->moe;
    int width = ws->config->width, padded = ROUND_UP(c->width, WIDTH_ALIGN);
    matrix *gate_up = weights_matrix(ws->weights, c->n_experts, 2 * padded, width);
    matrix *down = weights_matrix(ws->weights, c->n_experts, width, padded);
    for (int expert = 0; expert < c->n_experts; expert++) {
        load_expert_part(ws, gate_up, expert, 0, "gate", c->width, width);
        load_expert_part(ws, gate_up, expert, padded, "up", c->width, width);
        load_expert_part(ws, down, expert, 0, "down", width, c->width);
    }

    moe *self = weights_object(ws->weights, sizeof *self);
    self->base.run = moe_run;
    self->shared = c->n_shared ? mlp_load(ws, "mlp.shared_experts", c->n_shared * c->width) : NULL;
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
    };
    return &self->base;
}
