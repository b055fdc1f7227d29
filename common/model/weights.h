/* Puts tensors on the device and owns everything that a model allocates.
 *
 * The first failure is kept and later calls do nothing, so loading code reads straight through and asks
 * `weights_ok` at the end. Without a backend it only checks tensors and counts bytes. */
#pragma once

#include "backend/backend.h"
#include "checkpoint/quantisation.h"
#include "checkpoint/read_ahead.h"
#include "checkpoint/safetensors.h"

typedef struct weights weights;

/* `count` of a tensor's `whole` rows or columns, from `first` on. */
typedef struct {
    int first, count, whole;
    int step; /* 2 takes every second of those that become a matrix's rows; 0 is 1 */
} cut;

static inline cut uncut(int whole)
{
    return (cut){0, whole, whole};
}

/* `files` is NULL for seeded random weights, whose formats `q` then decides. `q` outlives the result, and
 * `reads`, which may be NULL, the loading. */
weights *weights_create(backend *b, const safetensors *files, const quantisation *q, read_ahead *reads);
void weights_free(weights *w);

/* Reads from another checkpoint from here on. `title`, a constant, goes before any later failure. */
void weights_switch(weights *w, const char *title, const safetensors *files, const quantisation *q);

bool weights_ok(const weights *w, error *err);
void weights_fail(weights *w, const char *format, ...) __attribute__((format(printf, 2, 3)));
size_t weights_bytes(const weights *w);

/* Sets what goes before every tensor name from here on, such as "model.layers.3.". */
void weights_enter(weights *w, const char *format, ...) __attribute__((format(printf, 2, 3)));

bool weights_are_random(const weights *w);

/* Whether the checkpoint has a tensor of this shape. False with random weights. */
bool weights_have_any(const weights *w, const char *name); /* of any shape */
bool weights_have(const weights *w, const char *name, int n_rows, int n_cols);

/* Zeroed host memory. */
__attribute__((returns_nonnull)) void *weights_object(weights *w, size_t bytes);

/* Device memory for activations. Layers that ask for the same name and size share it. */
void *weights_scratch(weights *w, const char *name, size_t bytes);

/* A copy of host values on the device. */
const void *weights_constant(weights *w, const void *values, size_t bytes);

/* 0, step, 2 * step, ... on the device. */
const int32_t *weights_counting(weights *w, int count, int step);

/* A norm's weights, plus `offset`. Random ones are all 1. */
const float *weights_norm_plus(weights *w, const char *name, int width, float offset);

static inline const float *weights_norm(weights *w, const char *name, int width)
{
    return weights_norm_plus(w, name, width, 0);
}

/* An integer tensor, whose items are below `limit`. */
const int32_t *weights_ids(weights *w, const char *name, int n_rows, int n_cols, int limit);

/* Any other tensor that is kept in F32; `n_rows` is 0 for a vector. */
const float *weights_floats(weights *w, const char *name, int n_rows, int n_cols);

/* Zeros to read into, which the caller frees. A pass that only measures reads nothing, and gets none. */
float *weights_room_to_read(const weights *w, size_t count);

/* Writes a tensor to host memory as F32. False if there is nothing to load, or after a failure. */
bool weights_read(weights *w, const char *name, int n_rows, int n_cols, float *out);

/* Likewise for some rows of a matrix. */
bool weights_read_rows(weights *w, const char *name, cut rows, int n_cols, float *out);

/* What a part of a tensor is best kept in: its own format if that is coded and the cuts keep its blocks
 * whole, else BF16. */
weight_format weights_format_for(const weights *w, const char *name, cut rows, cut cols);

/* The format of a matrix that stacks tensors of two: BF16 if no other takes both. */
weight_format weights_common_format(weight_format a, weight_format b);

/* Rounds both sizes up to WIDTH_ALIGN, with zeros. A BF16 matrix takes any tensor. */
__attribute__((returns_nonnull)) matrix *weights_matrix_in(weights *w, weight_format format, int count,
                                                           int n_out, int n_in);

static inline matrix *weights_matrix(weights *w, int count, int n_out, int n_in)
{
    return weights_matrix_in(w, FORMAT_BF16, count, n_out, n_in);
}

/* With random weights: fills `m` as the part of a longer stack that follows `n_before` matrices. */
void weights_randomize(weights *w, matrix *m, const char *name, int n_before);

/* Loads the tensor [n_rows, n_cols] into matrix `index`, from `first_row` on. With random weights, the
 * first tensor of a stack fills all of it. */
void weights_fill_cut(weights *w, matrix *m, int index, int first_row, const char *name, cut rows, cut cols);

static inline void weights_fill(weights *w, matrix *m, int index, int first_row, const char *name, int n_rows,
                                int n_cols)
{
    weights_fill_cut(w, m, index, first_row, name, uncut(n_rows), uncut(n_cols));
}

/* The same for a matrix whose rows are the tensor's columns. It is in BF16 or FORMAT_FP8. */
void weights_fill_transposed(weights *w, matrix *m, int index, int first_row, const char *name, cut rows,
                             cut cols);

/* Lets the backend choose kernels for a product, once for each shape. */
void weights_prepare_product(weights *w, const matmul_op *op);
