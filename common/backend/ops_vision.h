/* The image encoder's operations. The conventions of ops.h hold, but `max_rows` does not bound them.
 *
 * A row is a patch. An image's patches come a cell at a time, cells row by row, and row by row within a cell.
 * Images are packed one after another, and none's results depend on the others, or on where it lies. */
#pragma once

#include "backend/backend.h"

enum { MAX_PACKED_IMAGES = 64, MAX_VISION_HEAD_DIM = 128, N_COLOURS = 3 };

typedef struct {
    int height, width; /* in patches; multiples of `merge` */
    int merge;         /* patches on a cell's side */
} patch_grid;

typedef struct {
    int y, x;
} patch_place;

PORTABLE patch_place patch_grid_place(const patch_grid *grid, int row)
{
    int merge = grid->merge, cell = row / (merge * merge), within = row % (merge * merge);
    int n_columns = grid->width / merge;
    patch_place place = {cell / n_columns * merge + within / merge,
                         cell % n_columns * merge + within % merge};
    return place;
}

/* Each row becomes [colour, frame, y, x] of (level / 255 - mean) / deviation, and then zeros. */
typedef struct {
    patch_grid grid;
    const uint8_t *pixels; /* [grid.height * side, grid.width * side, N_COLOURS] */
    bf16 *out;             /* [patches, width] */
    int side, n_frames, width;
    float mean[N_COLOURS], deviation[N_COLOURS];
} cut_patches_op;

/* Where a row of pixels starts in a patch. */
PORTABLE const uint8_t *patch_pixels(const cut_patches_op *op, patch_place place, int y)
{
    return op->pixels + (((size_t)place.y * op->side + y) * op->grid.width + place.x) * op->side * N_COLOURS;
}

PORTABLE bf16 patch_item(const cut_patches_op *op, uint8_t level, int colour)
{
    return bf16_from_float(((float)level / 255 - op->mean[colour]) / op->deviation[colour]);
}

/* Starts the residual with the table's bilinear sample, corners on corners. Also writes the rotary angles:
 * the patch's y times each frequency, then its x times each. */
typedef struct {
    patch_grid grid;
    const float *table;       /* [table_side, table_side, width] */
    const float *frequencies; /* [head_dim / 4] */
    float *residual;          /* [patches, width] */
    float *angles;            /* [patches, cos: head_dim / 2 | sin: head_dim / 2] */
    int table_side, width, head_dim;
} place_patches_op;

/* Four rows of the table, and their shares. */
typedef struct {
    const float *rows[4];
    float shares[4];
} table_sample;

PORTABLE table_sample patch_table_sample(const place_patches_op *op, patch_place place)
{
    int last = op->table_side - 1, n_down = op->grid.height > 1 ? op->grid.height - 1 : 1,
        n_across = op->grid.width > 1 ? op->grid.width - 1 : 1;
    int y = place.y * last, x = place.x * last;
    float down = (float)(y % n_down) / (float)n_down, across = (float)(x % n_across) / (float)n_across;
    table_sample sample;
    for (int i = 0; i < 4; i++) {
        int row = y / n_down + (i / 2 && down > 0), column = x / n_across + (i % 2 && across > 0);
        sample.rows[i] = op->table + ((size_t)row * op->table_side + column) * op->width;
        sample.shares[i] = (i / 2 ? down : 1 - down) * (i % 2 ? across : 1 - across);
    }
    return sample;
}

PORTABLE float patch_angle(const place_patches_op *op, patch_place place, int pair)
{
    int n_frequencies = op->head_dim / 4;
    return (float)(pair < n_frequencies ? place.y : place.x) * op->frequencies[pair % n_frequencies];
}

/* With `in`, residual += in + in_bias. Then out = weight * (residual - mean) / sqrt(variance + eps) + bias.
 * Rows are dense. */
typedef struct {
    const bf16 *in; /* or NULL */
    const float *in_bias;
    float *residual;
    const float *weight, *bias;
    bf16 *out;
    int n_rows, width;
    float eps;
} layer_norm_op;

/* rows = gelu(rows + bias). Rows are dense. */
typedef struct {
    bf16 *rows;
    const float *bias;
    int n_rows, width;
    bool exact; /* with erf, else with tanh */
} gelu_op;

/* The form with tanh is x * sigmoid(this). */
PORTABLE float gelu_gate(float x)
{
    return x * (1.5957691216f + 0.0713548163f * x * x);
}

/* Adds the bias, and rotates channels (i, i + head_dim / 2) of each query and key. */
typedef struct {
    bf16 *qkv; /* [n_rows, queries | keys | values], each [n_heads, head_dim] */
    const float *bias;
    const float *angles; /* from place_patches_op */
    int n_rows, n_heads, head_dim;
} rotate_heads_op;

/* In the order of --vision-attention's choices. */
typedef enum { VISION_ATTENTION_AUTO, VISION_ATTENTION_CUDNN, VISION_ATTENTION_NATIVE } vision_attention_kind;

/* Each patch attends to all of its image, with scores scaled by 1 / sqrt(head_dim). */
typedef struct {
    bf16 *qkv; /* [max_rows, ...] as in rotate_heads_op; only opening writes to it */
    bf16 *out; /* [max_rows, n_heads, head_dim] */
    int max_rows, n_heads, head_dim;
    int max_image_rows;
} vision_attention_spec;

/* Image i has the rows from starts[i] to starts[i + 1], and at least one. */
typedef struct {
    int n_images;
    int32_t starts[MAX_PACKED_IMAGES + 1];
} image_rows;

/* One way to attend, between fixed buffers. */
typedef struct vision_attention vision_attention;
struct vision_attention {
    char name[48]; /* "native" or "cudnn 9.19.0, 132 SMs"; equal names promise equal bits */
    bool (*run)(vision_attention *a, const image_rows *images, error *err);
    void (*close)(vision_attention *a);
};

struct vision_ops {
    void (*cut_patches)(backend *b, const cut_patches_op *op);
    void (*place_patches)(backend *b, const place_patches_op *op);
    void (*layer_norm)(backend *b, const layer_norm_op *op);
    void (*gelu)(backend *b, const gelu_op *op);
    void (*rotate_heads)(backend *b, const rotate_heads_op *op);

    /* At start-up. It may overwrite both buffers. */
    vision_attention *(*attention_open)(backend *b, vision_attention_kind kind,
                                        const vision_attention_spec *spec, error *err);
};
