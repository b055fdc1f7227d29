/* The images in a sequence's prompt, and the rotary positions that they give its tokens. */
#pragma once

#include "backend/ops.h"
#include "base/error.h"
#include "kv/prompt_image.h"

/* All zeros in a text model. */
typedef struct {
    int32_t token;
    int max_tokens;     /* of one image */
    size_t token_bytes; /* of pixels */
} image_rules;

/* Of images that came from outside. */
bool images_check(const prompt_image_vec *images, const image_rules *rules, const int32_t *prompt,
                  int n_prompt, error *err);

/* Their pixels are only lent. */
void images_free(prompt_image_vec *images);

/* Writes `shifts`, as in rope_angles_op, for `n_tokens` from `position` on. */
void images_shift_positions(const prompt_image_vec *images, int position, int n_tokens, int32_t *shifts);
