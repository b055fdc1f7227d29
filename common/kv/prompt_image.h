/* An image as a prompt holds it: a run of placeholder tokens, one for each cell of a grid, row by row. */
#pragma once

#include <stdint.h>

#include "base/sha256.h"
#include "base/vec.h"

typedef struct {
    int position; /* of its first token */
    int n_rows, n_columns;
    digest content;  /* of its prepared pixels and its grid */
    uint8_t *pixels; /* RGB, row by row, a square of patch * merge for each cell; NULL if left behind */
} prompt_image;

/* In order of position, and apart. */
typedef VEC(prompt_image) prompt_image_vec;

static inline int prompt_image_tokens(const prompt_image *image)
{
    return image->n_rows * image->n_columns;
}

static inline int prompt_image_end(const prompt_image *image)
{
    return image->position + prompt_image_tokens(image);
}
