/* Turns images into rows that a text model reads, and remembers the latest. The backend's thread only.
 *
 * An image's features depend on the image alone: never on what was encoded with it, or on the cache. */
#pragma once

#include "backend/ops_vision.h"
#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"
#include "kv/prompt_image.h"

typedef struct tower tower;

typedef struct {
    const model_config *config;
    const safetensors *files; /* NULL for random weights */
    int attention;            /* a vision_attention_kind */
    int max_step_tokens;      /* in the slices of one call */
    int max_image_tokens;
} tower_spec;

/* Checks the tensors, and counts the device memory that `tower_open` takes. */
bool tower_measure(const tower_spec *spec, size_t *bytes, error *err);

/* After the backend's `prepare`. Nothing in `spec` is needed afterwards. Closing accepts NULL. */
tower *tower_open(backend *b, const tower_spec *spec, error *err);
void tower_close(tower *t);

/* "native" or "cudnn 9.19.0, 132 SMs": part of the numeric class. */
const char *tower_attention(const tower *t);

/* Some of an image's tokens, and the first of the rows that they stand in. */
typedef struct {
    const prompt_image *image;
    int first_token, n_tokens, first_row;
} image_slice;

/* Queues work that gives the slices' rows, of config->width, their features. Plane 0 has the embeddings and
 * plane k what is added after the k-th layer, up to n_deepstack; it starts at out + k * plane_items. Other
 * rows are left alone. The slices and their pixels are read only during the call.
 *
 * Fails for an image that is too large, or that is not cached and has no pixels. The tower stays usable. */
bool tower_features(tower *t, const image_slice *slices, int n_slices, bf16 *out, size_t plane_items,
                    error *err);

/* Images that have been encoded, as opposed to found in the cache. */
uint64_t tower_n_encoded(const tower *t);
