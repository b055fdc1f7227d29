/* Qwen's vision transformer, over several images at once. */
#pragma once

#include "model/weights.h"
#include "vision/tower.h"

typedef struct encoder encoder;

/* Images that are encoded together. */
typedef struct {
    const prompt_image *images[MAX_PACKED_IMAGES];
    int n_images, n_tokens;
} image_pack;

/* It belongs to `w`, which keeps any failure. `max_tokens` bounds a pack. */
encoder *encoder_load(weights *w, const tower_spec *spec, int max_tokens);

/* What the attention that `encoder_run` is given must be opened with. */
const vision_attention_spec *encoder_attention_spec(const encoder *e);

/* Queues the work. Returns the features of the pack's tokens in order, on the device until the next call, as
 * [1 + n_deepstack, max_tokens, the text model's width]; or NULL. */
const bf16 *encoder_run(const encoder *e, backend *b, vision_attention *attention, const image_pack *pack,
                        error *err);
