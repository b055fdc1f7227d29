/* The tensors of a checkpoint, memory-mapped from one safetensors file or from the shards of an index. */
#pragma once

#include "base/dtype.h"
#include "base/error.h"

typedef struct safetensors safetensors;

typedef struct {
    const void *data; /* perhaps unaligned; valid until safetensors_close */
    dtype type;
    const void *scales; /* in E4M3 and E2M1, one for each block of weights, row-major; else NULL */
    dtype scale_type;
} tensor;

/* Checks every header against its file's length, so that no later read can fault. */
safetensors *safetensors_open(const char *model_dir, error *err);
void safetensors_close(safetensors *files);

bool safetensors_has(const safetensors *files, const char *name);

/* Whether both are there, with equal types, shapes and bytes. */
bool safetensors_equal(const safetensors *files, const char *name, const char *other_name);

/* False if the tensor is missing or of a type that is never read. */
bool safetensors_type(const safetensors *files, const char *name, dtype *type);

/* Finds a [n_rows, n_cols] tensor, or with `n_rows` 0 a vector of `n_cols`. An error names the tensor.
 * One of a higher rank counts if its first sizes multiply to `n_rows`, and the rest to `n_cols`.
 *
 * A matrix may be coded: F8_E4M3 with a scale for each 128 rows by 128 columns, or E2M1 packed in I8 with one
 * for each 32 columns. The scales of X are X_scale_inv; those of X.weight may be X.scale. */
bool safetensors_find(const safetensors *files, const char *name, int n_rows, int n_cols, tensor *out,
                      error *err);

/* Copies an integer tensor, whose items must be from 0 to below `limit`. */
bool safetensors_read_ids(const safetensors *files, const char *name, int n_rows, int n_cols, int limit,
                          int32_t *out, error *err);
