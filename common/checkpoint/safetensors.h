/* The tensors of a checkpoint, memory-mapped from one safetensors file or from the shards of an index. */
#pragma once

#include "base/dtype.h"
#include "base/error.h"
#include "base/sha256.h"

typedef struct safetensors safetensors;

typedef struct {
    const void *data; /* perhaps unaligned; valid until safetensors_close */
    dtype type;
} tensor;

/* Checks every header against its file's length, so that no later read can fault. */
safetensors *safetensors_open(const char *model_dir, error *err);
void safetensors_close(safetensors *files);

bool safetensors_has(const safetensors *files, const char *name);

/* Finds a [n_rows, n_cols] tensor, or with `n_rows` 0 a vector of `n_cols`. An error names the tensor. */
bool safetensors_find(const safetensors *files, const char *name, int n_rows, int n_cols, tensor *out,
                      error *err);

/* Tells checkpoints apart in milliseconds, however they are sharded: names, types, shapes and a sample of
 * each tensor's bytes. */
digest safetensors_fingerprint(const safetensors *files);
