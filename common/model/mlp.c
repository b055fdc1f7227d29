/* The dense SwiGLU block. */
#include "base/alloc.h"
#include "base/macros.h"
#include "model/block.h"

typedef struct {
    feed_forward base;
    linear gate_up, down;
    swiglu_op activation;
} mlp;

static void mlp_run(const feed_forward *f, const workspace *ws, int n_rows)
{
    const mlp *self = (const mlp *)f;
    linear_run(ws, &self->gate_up, n_rows);
    if (!self->gate_up.product.activated) {
        swiglu_op activation = self->activation;
        activation.n_rows = n_rows;
        ws->backend->swiglu(ws->backend, &activation);
    }
    linear_run(ws, &self->down, n_rows);
}

const feed_forward *mlp_load(const workspace *ws, const char *name, int inner_width, bool follows_router)
{
    int width = ws->config->width, padded = ROUND_UP(inner_width, WIDTH_ALIGN);
    bool biased = ws->config->mlp_bias;
    bf16 *gate_up = workspace_rows(ws, "gate and up", ws->max_rows, 2 * padded);
    bf16 *inner = workspace_rows(ws, "activated", ws->max_rows, padded);
    char *gate = xformat("%s.gate_proj", name), *up = xformat("%s.up_proj", name),
         *down = xformat("%s.down_proj", name);

    mlp *self = weights_object(ws->weights, sizeof *self);
    self->base.run = mlp_run;
    self->gate_up =
        linear_load(ws, (linear_part[]){{gate, inner_width, biased}, {up, inner_width, biased}, {0}}, width,
                    ws->in, 0, gate_up);
    self->gate_up.product.activated = biased ? NULL : inner;
    self->gate_up.product.independent = follows_router;
    self->activation = (swiglu_op){.gate_up = gate_up, .out = inner, .width = padded};
    self->down = linear_load(ws, (linear_part[]){{down, width, biased}, {0}}, inner_width, inner, 0, ws->out);
    free(gate);
    free(up);
    free(down);
    return &self->base;
}
