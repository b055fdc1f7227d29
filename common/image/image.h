/* JPEG, PNG and WebP files as a vision model sees them. Files may come from anyone. Any thread. */
#pragma once

#include "base/error.h"
#include "kv/prompt_image.h"

enum { IMAGE_CHANNELS = 3, IMAGE_MAX_PIXELS = 1 << 26, IMAGE_MAX_ASPECT = 200 };

typedef struct {
    const uint8_t *bytes;
    size_t length;
} image_file;

/* What a model takes: whole square cells, one for each token, of an area between two bounds. */
typedef struct {
    int cell_side;
    int min_pixels, max_pixels;
} image_sizing;

/* Sets the grid of `out`, and returns the number of pixels in the file, or 0. It reads only the header. */
size_t image_measure(image_file file, const image_sizing *sizing, prompt_image *out, error *err);

/* Sets the pixels, which the caller frees, and the content of an image that image_measure gave its grid. */
bool image_prepare(image_file file, int cell_side, prompt_image *image, error *err);

static inline size_t image_bytes(const prompt_image *image, int cell_side)
{
    return (size_t)prompt_image_tokens(image) * cell_side * cell_side * IMAGE_CHANNELS;
}
