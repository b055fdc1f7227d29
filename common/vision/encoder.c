#include "vision/encoder.h"

#include <stdio.h>

#include "base/alloc.h"
#include "base/macros.h"

enum { NAME_SIZE = 64 };

static const float NORM_EPS = 1e-6f;

/* A product between fixed buffers. Whatever reads its result next adds the bias. */
typedef struct {
    matmul_op product;
    const float *bias;
} projection;

typedef struct {
    const float *weight, *bias;
    int width;
} norm_weights;

/* A block's feed-forward part, or a merger. */
typedef struct {
    norm_weights norm;
    projection up, down;
} perceptron;

typedef struct {
    norm_weights norm;
    projection qkv, out;
    perceptron mlp;
} block;

struct encoder {
    vision_config config;
    int max_tokens, cell_patches, text_width;
    vision_attention_spec attention;

    projection embedding;
    const float *position_table, *frequencies;
    block *blocks;
    perceptron mergers[1 + MAX_DEEPSTACK]; /* one for each plane of features */

    uint8_t *pixels; /* of one image */
    float *residual, *angles;
    bf16 *normed, *addend; /* [max_rows, width] */
    bf16 *wide;            /* patches, then each block's queries, keys and values, then inner activations */
    bf16 *features;
};

static int patch_width(const vision_config *v)
{
    return N_COLOURS * v->n_frames * v->patch * v->patch;
}

static size_t pixel_bytes(const encoder *e, int n_tokens)
{
    return (size_t)n_tokens * e->cell_patches * e->config.patch * e->config.patch * N_COLOURS;
}

static const char *join(char buffer[NAME_SIZE], const char *name, const char *suffix)
{
    snprintf(buffer, NAME_SIZE, "%s.%s", name, suffix);
    return buffer;
}

/* `product` gives the buffers and the most rows. */
static projection load_projection(weights *w, const char *name, int n_out, int n_in, matmul_op product)
{
    char full[NAME_SIZE];
    matrix *m = weights_matrix(w, 1, n_out, n_in);
    weights_fill(w, m, 0, 0, join(full, name, "weight"), n_out, n_in);
    product.weights = m;
    product.in_stride = m->n_in;
    product.out_stride = m->n_out;
    weights_prepare_product(w, &product);

    float *bias = xcalloc(m->n_out, sizeof *bias);
    weights_read(w, join(full, name, "bias"), 0, n_out, bias);
    projection p = {product, weights_constant(w, bias, m->n_out * sizeof *bias)};
    free(bias);
    return p;
}

static matmul_op between(const bf16 *in, bf16 *out, int max_rows)
{
    return (matmul_op){.in = in, .out = out, .n_rows = max_rows};
}

static norm_weights load_norm(weights *w, const char *name, int width)
{
    char full[NAME_SIZE];
    norm_weights n = {.weight = weights_norm(w, join(full, name, "weight"), width), .width = width};
    n.bias = weights_floats(w, join(full, name, "bias"), 0, width);
    return n;
}

static void load_block(const encoder *e, weights *w, block *k)
{
    int width = e->config.width, inner = e->config.ffn_width, n = e->attention.max_rows;
    k->norm = load_norm(w, "norm1", width);
    k->qkv = load_projection(w, "attn.qkv", 3 * width, width, between(e->normed, e->wide, n));
    k->out = load_projection(w, "attn.proj", width, width, between(e->normed, e->addend, n));
    k->mlp.norm = load_norm(w, "norm2", width);
    k->mlp.up = load_projection(w, "mlp.linear_fc1", inner, width, between(e->normed, e->wide, n));
    k->mlp.down = load_projection(w, "mlp.linear_fc2", width, inner, between(e->wide, e->addend, n));
}

/* The last merger normalises each patch, and those of deepstack a whole cell. */
static void load_merger(encoder *e, weights *w, int plane)
{
    int joined = e->config.width * e->cell_patches, n = e->max_tokens;
    bf16 *out = e->features ? e->features + (size_t)plane * n * e->text_width : NULL;
    perceptron *m = &e->mergers[plane];
    if (plane == 0)
        weights_enter(w, "model.visual.merger.");
    else
        weights_enter(w, "model.visual.deepstack_merger_list.%d.", plane - 1);
    m->norm = load_norm(w, "norm", plane == 0 ? e->config.width : joined);
    m->up = load_projection(w, "linear_fc1", joined, joined, between(e->normed, e->wide, n));
    m->down = load_projection(w, "linear_fc2", e->text_width, joined, between(e->wide, out, n));
}

static void take_buffers(encoder *e, weights *w, int max_image_tokens)
{
    const vision_config *v = &e->config;
    int max_rows = e->max_tokens * e->cell_patches, head_dim = v->width / v->n_heads;
    int widest = MAX(patch_width(v), MAX(3 * v->width, v->ffn_width));
    size_t n_items = (size_t)max_rows * v->width, n_features = (size_t)e->max_tokens * e->text_width;
    e->pixels = weights_scratch(w, "pixels", pixel_bytes(e, max_image_tokens));
    e->residual = weights_scratch(w, "residual", n_items * sizeof(float));
    e->angles = weights_scratch(w, "angles", (size_t)max_rows * head_dim * sizeof(float));
    e->normed = weights_scratch(w, "normed", n_items * sizeof(bf16));
    e->addend = weights_scratch(w, "addend", n_items * sizeof(bf16));
    e->wide = weights_scratch(w, "wide", (size_t)max_rows * ROUND_UP(widest, WIDTH_ALIGN) * sizeof(bf16));
    e->features = weights_scratch(w, "features", (1 + v->n_deepstack) * n_features * sizeof(bf16));
    e->attention = (vision_attention_spec){.qkv = e->wide,
                                           .out = e->normed,
                                           .max_rows = max_rows,
                                           .n_heads = v->n_heads,
                                           .head_dim = head_dim,
                                           .max_image_rows = max_image_tokens * e->cell_patches};
}

static const float *load_frequencies(weights *w, double theta, int head_dim)
{
    float frequencies[MAX_VISION_HEAD_DIM / 4];
    int count = head_dim / 4;
    CHECK(head_dim <= MAX_VISION_HEAD_DIM);
    for (int i = 0; i < count; i++)
        frequencies[i] = (float)pow(theta, -(double)i / count);
    return weights_constant(w, frequencies, count * sizeof *frequencies);
}

encoder *encoder_load(weights *w, const tower_spec *spec, int max_tokens)
{
    const vision_config *v = &spec->config->vision;
    encoder *e = weights_object(w, sizeof *e);
    *e = (encoder){.config = *v,
                   .max_tokens = max_tokens,
                   .cell_patches = v->merge * v->merge,
                   .text_width = spec->config->width,
                   .blocks = weights_object(w, v->n_layers * sizeof *e->blocks)};
    take_buffers(e, w, spec->max_image_tokens);
    weights_enter(w, "model.visual.");
    e->embedding = load_projection(w, "patch_embed.proj", v->width, patch_width(v),
                                   between(e->wide, e->addend, e->attention.max_rows));
    e->position_table = weights_floats(w, "pos_embed.weight", v->position_side * v->position_side, v->width);
    e->frequencies = load_frequencies(w, v->rope_theta, e->attention.head_dim);
    for (int i = 0; i < v->n_layers; i++) {
        weights_enter(w, "model.visual.blocks.%d.", i);
        load_block(e, w, &e->blocks[i]);
    }
    for (int plane = 0; plane <= v->n_deepstack; plane++)
        load_merger(e, w, plane);
    return e;
}

const vision_attention_spec *encoder_attention_spec(const encoder *e)
{
    return &e->attention;
}

/* One run over a pack. */
typedef struct {
    const encoder *encoder;
    backend *backend;
    image_rows images;
    int n_rows;
    const projection *unadded; /* whose result the next norm adds to the residual, or NULL */
} pass;

static void add_image(pass *p, const prompt_image *image)
{
    const encoder *e = p->encoder;
    const vision_config *v = &e->config;
    backend *b = p->backend;
    size_t first = p->n_rows;
    cut_patches_op cutting = {.grid = {image->n_rows * v->merge, image->n_columns * v->merge, v->merge},
                              .pixels = e->pixels,
                              .out = e->wide + first * e->embedding.product.in_stride,
                              .side = v->patch,
                              .n_frames = v->n_frames,
                              .width = e->embedding.product.in_stride};
    memcpy(cutting.mean, v->mean, sizeof cutting.mean);
    memcpy(cutting.deviation, v->deviation, sizeof cutting.deviation);
    b->upload(b, e->pixels, image->pixels, pixel_bytes(e, prompt_image_tokens(image)));
    b->vision->cut_patches(b, &cutting);
    b->vision->place_patches(b, &(place_patches_op){.grid = cutting.grid,
                                                    .table = e->position_table,
                                                    .frequencies = e->frequencies,
                                                    .residual = e->residual + first * v->width,
                                                    .angles = e->angles + first * e->attention.head_dim,
                                                    .table_side = v->position_side,
                                                    .width = v->width,
                                                    .head_dim = e->attention.head_dim});
    p->n_rows += cutting.grid.height * cutting.grid.width;
    p->images.starts[++p->images.n_images] = p->n_rows;
}

static void project(const pass *p, const projection *layer, int n_rows)
{
    matmul_op product = layer->product;
    product.n_rows = n_rows;
    p->backend->matmul(p->backend, &product);
}

static void normalize(pass *p, const norm_weights *norm)
{
    const encoder *e = p->encoder;
    layer_norm_op op = {.in = p->unadded ? e->addend : NULL,
                        .in_bias = p->unadded ? p->unadded->bias : NULL,
                        .residual = e->residual,
                        .weight = norm->weight,
                        .bias = norm->bias,
                        .out = e->normed,
                        .n_rows = p->n_rows / (norm->width / e->config.width),
                        .width = norm->width,
                        .eps = NORM_EPS};
    p->backend->vision->layer_norm(p->backend, &op);
    p->unadded = NULL;
}

static void run_perceptron(pass *p, const perceptron *m, int n_rows, bool exact_gelu)
{
    normalize(p, &m->norm);
    project(p, &m->up, n_rows);
    p->backend->vision->gelu(
        p->backend, &(gelu_op){p->encoder->wide, m->up.bias, n_rows, m->up.product.out_stride, exact_gelu});
    project(p, &m->down, n_rows);
}

static void merge(pass *p, int plane)
{
    const encoder *e = p->encoder;
    const perceptron *m = &e->mergers[plane];
    int n_tokens = p->n_rows / e->cell_patches;
    run_perceptron(p, m, n_tokens, true);
    p->backend->add_bias(p->backend, &(bias_op){.rows = m->down.product.out,
                                                .bias = m->down.bias,
                                                .n_rows = n_tokens,
                                                .width = e->text_width,
                                                .stride = e->text_width});
}

/* Deepstack's mergers need the residual complete, so each follows the first norm after its block. */
static void merge_after(pass *p, int layer)
{
    const vision_config *v = &p->encoder->config;
    for (int i = 0; i < v->n_deepstack; i++)
        if (v->deepstack[i] == layer)
            merge(p, 1 + i);
}

static bool run_block(pass *p, int layer, vision_attention *attention, error *err)
{
    const encoder *e = p->encoder;
    const block *k = &e->blocks[layer];
    normalize(p, &k->norm);
    project(p, &k->qkv, p->n_rows);
    p->backend->vision->rotate_heads(p->backend,
                                     &(rotate_heads_op){e->wide, k->qkv.bias, e->angles, p->n_rows,
                                                        e->config.n_heads, e->attention.head_dim});
    if (!attention->run(attention, &p->images, err))
        return false;
    project(p, &k->out, p->n_rows);
    merge_after(p, layer - 1); /* here, where its buffers are free and the residual has not yet moved on */
    p->unadded = &k->out;
    run_perceptron(p, &k->mlp, p->n_rows, false);
    p->unadded = &k->mlp.down;
    return true;
}

const bf16 *encoder_run(const encoder *e, backend *b, vision_attention *attention, const image_pack *pack,
                        error *err)
{
    CHECK(pack->n_tokens <= e->max_tokens);
    pass p = {.encoder = e, .backend = b, .unadded = &e->embedding};
    for (int i = 0; i < pack->n_images; i++)
        add_image(&p, pack->images[i]);
    project(&p, &e->embedding, p.n_rows);
    for (int layer = 0; layer < e->config.n_layers; layer++)
        if (!run_block(&p, layer, attention, err))
            return NULL;
    merge(&p, 0);
    merge_after(&p, e->config.n_layers - 1);
    return e->features;
}
