/* Puts tensors on the device and owns everything that a model allocates.
 *
 * The first failure is kept and later calls do nothing, so loading code reads straight through and asks
 * `weights_ok` at the end. Without a backend it only checks tensors and counts bytes. */
#pragma once

#include "backend/backend.h"
#include "checkpoint/safetensors.h"

typedef struct weights weights;

/* `files` is NULL for seeded random weights, whose layers' matrices are then of `random_type`. */
weights *weights_create(backend *b, const safetensors *files, dtype random_type);
void weights_free(weights *w);

bool weights_ok(const weights *w, error *err);
size_t weights_bytes(const weights *w);

/* Sets what goes before every tensor name from here on, such as "model.layers.3.". */
void weights_enter(weights *w, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Zeroed host memory. */
__attribute__((returns_nonnull)) void *weights_object(weights *w, size_t bytes);

/* Device memory for activations. Layers that ask for the same name and size share it. */
void *weights_scratch(weights *w, const char *name, size_t bytes);

/* A copy of host values on the device. */
const void *weights_constant(weights *w, const void *values, size_t bytes);

/* A norm's weights. Random ones are all 1. */
const float *weights_norm(weights *w, const char *name, int width);

/* Any other tensor that is kept in F32; `n_rows` is 0 for a vector. */
const float *weights_floats(weights *w, const char *name, int n_rows, int n_cols);

/* Writes a tensor to host memory as F32. False if there is nothing to load, or after a failure. */
bool weights_read(weights *w, const char *name, int n_rows, int n_cols, float *out);

/* What a layer's matrix is best kept in: the tensor's own type if that is coded, else BF16. */
dtype weights_type(const weights *w, const char *name);

/* The type of a matrix that stacks tensors of two. */
static inline dtype common_matrix_type(dtype a, dtype b)
{
    return a == b ? a : DTYPE_BF16;
}

/* Rounds both sizes up to WIDTH_ALIGN, with zeros. A BF16 matrix takes any tensor, and a coded one its own
 * type. */
__attribute__((returns_nonnull)) matrix *weights_matrix_in(weights *w, dtype type, int count, int n_out,
                                                           int n_in);

static inline matrix *weights_matrix(weights *w, int count, int n_out, int n_in)
{
    return weights_matrix_in(w, DTYPE_BF16, count, n_out, n_in);
}

/* Loads the tensor [n_rows, n_cols] into matrix `index`, from `first_row` on. With random weights, the
 * first tensor of a stack fills all of it. */
void weights_fill(weights *w, matrix *m, int index, int first_row, const char *name, int n_rows, int n_cols);

/* Lets the backend choose kernels for a product, once for each shape. */
void weights_prepare_product(weights *w, const matmul_op *op);
