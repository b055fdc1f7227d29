#include <stdio.h>

#include "base/alloc.h"
#include "base/macros.h"
#include "model/block.h"

enum { NAME_SIZE = 96 };

bf16 *workspace_rows(const workspace *ws, const char *name, int n_rows, int width)
{
    return weights_scratch(ws->weights, name, (size_t)n_rows * width * sizeof(bf16));
}

linear linear_of(const workspace *ws, matmul_op product)
{
    weights_prepare_product(ws->weights, &product);
    return (linear){.product = product};
}

static dtype part_type(const workspace *ws, const linear_part *part)
{
    char name[NAME_SIZE];
    snprintf(name, sizeof name, "%s.weight", part->name);
    return weights_type(ws->weights, name);
}

linear linear_load(const workspace *ws, const linear_part *parts, int n_in, const bf16 *in, int in_stride,
                   bf16 *out)
{
    int n_out = 0;
    bool biased = false;
    dtype type = part_type(ws, parts);
    for (const linear_part *part = parts; part->name; part++) {
        n_out += ROUND_UP(part->n_out, WIDTH_ALIGN);
        biased |= part->biased;
        type = common_matrix_type(type, part_type(ws, part));
    }
    matrix *stacked = weights_matrix_in(ws->weights, type, 1, n_out, n_in);
    float *bias = xcalloc(n_out, sizeof *bias);
    int first = 0;
    for (const linear_part *part = parts; part->name; part++) {
        char name[NAME_SIZE];
        snprintf(name, sizeof name, "%s.weight", part->name);
        weights_fill(ws->weights, stacked, 0, first, name, part->n_out, n_in);
        snprintf(name, sizeof name, "%s.bias", part->name);
        if (part->biased)
            weights_read(ws->weights, name, 0, part->n_out, bias + first);
        first += ROUND_UP(part->n_out, WIDTH_ALIGN);
    }
    linear l = linear_of(ws, (matmul_op){.weights = stacked,
                                         .in = in,
                                         .out = out,
                                         .n_rows = ws->max_rows,
                                         .in_stride = in_stride ? in_stride : stacked->n_in,
                                         .out_stride = n_out});
    l.bias = biased ? weights_constant(ws->weights, bias, n_out * sizeof *bias) : NULL;
    free(bias);
    return l;
}

void linear_run(const workspace *ws, const linear *l, int n_rows)
{
    matmul_op product = l->product;
    CHECK(n_rows <= product.n_rows);
    product.n_rows = n_rows;
    ws->backend->matmul(ws->backend, &product);
    if (l->bias)
        ws->backend->add_bias(ws->backend, &(bias_op){product.out, l->bias, n_rows, product.weights->n_out,
                                                      product.out_stride});
}
