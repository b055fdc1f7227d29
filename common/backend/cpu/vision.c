/* The image encoder's operations that pass once over each row. Functions of the C library are taken in double
 * precision, so that all libraries agree on the rounded result. */
#include "backend/cpu/vision.h"

static void cut_patch(cpu_worker *w, const void *job, int row)
{
    (void)w;
    const cut_patches_op *op = job;
    patch_place place = patch_grid_place(&op->grid, row);
    bf16 *out = op->out + (size_t)row * op->width, *end = out + op->width;
    size_t area = (size_t)op->side * op->side;
    for (int colour = 0; colour < N_COLOURS; colour++) {
        for (int y = 0; y < op->side; y++) {
            const uint8_t *pixel = patch_pixels(op, place, y);
            for (int x = 0; x < op->side; x++, pixel += N_COLOURS)
                *out++ = patch_item(op, pixel[colour], colour);
        }
        for (int frame = 1; frame < op->n_frames; frame++, out += area)
            memcpy(out, out - area, area * sizeof *out);
    }
    memset(out, 0, (end - out) * sizeof *out);
}

static void cut_patches(backend *b, const cut_patches_op *op)
{
    cpu_run(b, op->grid.height * op->grid.width, op->width, cut_patch, op);
}

static void place_patch(cpu_worker *w, const void *job, int row)
{
    const place_patches_op *op = job;
    patch_place place = patch_grid_place(&op->grid, row);
    table_sample sample = patch_table_sample(op, place);
    float *residual = op->residual + (size_t)row * op->width;
    memset(residual, 0, op->width * sizeof *residual);
    for (size_t i = 0; i < COUNT_OF(sample.rows); i++)
        w->kernels->add_scaled(residual, sample.rows[i], sample.shares[i], op->width);

    int n_pairs = op->head_dim / 2;
    float *angles = op->angles + (size_t)row * op->head_dim;
    for (int i = 0; i < n_pairs; i++) {
        double angle = patch_angle(op, place, i);
        angles[i] = (float)cos(angle);
        angles[n_pairs + i] = (float)sin(angle);
    }
}

static void place_patches(backend *b, const place_patches_op *op)
{
    cpu_run(b, op->grid.height * op->grid.width, op->width + 15 * op->head_dim, place_patch, op);
}

/* In the first half of scratch memory for two rows. */
static float *biased_row(cpu_worker *w, const bf16 *in, const float *bias, int width)
{
    float *x = worker_scratch(w, SCRATCH_ROWS, width, 2 * sizeof *x);
    w->kernels->widen(x, in, width);
    w->kernels->add_scaled(x, bias, 1, width);
    return x;
}

static void layer_norm_row(cpu_worker *w, const void *job, int row)
{
    const layer_norm_op *op = job;
    const cpu_kernels *k = w->kernels;
    size_t first = (size_t)row * op->width;
    float *residual = op->residual + first, *x = worker_scratch(w, SCRATCH_SUMS, op->width, sizeof *x);
    if (op->in)
        k->add_scaled(residual, biased_row(w, op->in + first, op->in_bias, op->width), 1, op->width);
    double sum = 0;
    for (int i = 0; i < op->width; i++)
        sum += residual[i];
    k->shift_divide(x, residual, (float)(sum / op->width), 1, op->width);
    k->rms_norm(x, x, op->weight, op->eps, op->width);
    k->add_scaled(x, op->bias, 1, op->width);
    k->narrow(op->out + first, x, op->width);
}

static void layer_norm(backend *b, const layer_norm_op *op)
{
    cpu_run(b, op->n_rows, 2 * (size_t)op->width, layer_norm_row, op);
}

static void gelu_row(cpu_worker *w, const void *job, int row)
{
    const gelu_op *op = job;
    bf16 *items = op->rows + (size_t)row * op->width;
    float *x = biased_row(w, items, op->bias, op->width), *small = x + op->width;
    if (op->exact) {
        for (int i = 0; i < op->width; i++)
            x[i] *= (float)(0.5 * erfc(x[i] * -M_SQRT1_2));
    } else {
        for (int i = 0; i < op->width; i++)
            small[i] = -fabsf(gelu_gate(x[i]));
        w->kernels->exponentiate(small, small, 0, op->width);
        for (int i = 0; i < op->width; i++) {
            const float above[] = {small[i], 1}; /* indexed, because a branch on the sign is a coin toss */
            x[i] *= above[x[i] > 0] / (1 + small[i]);
        }
    }
    w->kernels->narrow(items, x, op->width);
}

static void gelu(backend *b, const gelu_op *op)
{
    cpu_run(b, op->n_rows, (size_t)op->width * (op->exact ? 20 : 3), gelu_row, op);
}

static void rotate_row(cpu_worker *w, const void *job, int row)
{
    const rotate_heads_op *op = job;
    int n_pairs = op->head_dim / 2, width = 3 * op->n_heads * op->head_dim;
    bf16 *items = op->qkv + (size_t)row * width;
    const float *cosines = op->angles + (size_t)row * op->head_dim, *sines = cosines + n_pairs;
    float *all = biased_row(w, items, op->bias, width), *head = all;
    for (int h = 0; h < 2 * op->n_heads; h++, head += op->head_dim) {
        for (int i = 0; i < n_pairs; i++) {
            float x = head[i], y = head[n_pairs + i];
            head[i] = x * cosines[i] - y * sines[i];
            head[n_pairs + i] = y * cosines[i] + x * sines[i];
        }
    }
    w->kernels->narrow(items, all, width);
}

static void rotate_heads(backend *b, const rotate_heads_op *op)
{
    cpu_run(b, op->n_rows, 2 * (size_t)op->n_heads * op->head_dim, rotate_row, op);
}

const vision_ops cpu_vision_ops = {
    .cut_patches = cut_patches,
    .place_patches = place_patches,
    .layer_norm = layer_norm,
    .gelu = gelu,
    .rotate_heads = rotate_heads,
    .attention_open = cpu_vision_attention_open,
};
