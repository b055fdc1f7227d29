/* The name of a set of weights: a digest of a checkpoint's config.json and tensors, wherever they are kept
 * and however they are sharded. */
#pragma once

#include "checkpoint/safetensors.h"

typedef struct {
    char text[17]; /* in hex, or "random-" and hex */
} weights_name;

/* `files` is NULL for random weights. Up to 32 MiB of tensors are read whole. Of more, each tensor gives at
 * least 4 KiB, from places that are spread evenly over it, and nothing else is read from the disk. */
bool fingerprint_weights(const char *model_dir, const char *overrides, const safetensors *files,
                         weights_name *out, error *err);
