/* Antialiased bicubic scaling, with the integer arithmetic of PyTorch's. Private to this folder. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* RGB pixels seen in any orientation: the steps are in bytes, and may be negative. */
typedef struct {
    const uint8_t *first;
    int width, height;
    ptrdiff_t column_step, row_step;
} pixel_view;

/* Writes `height` rows of `width` RGB pixels. */
void resize_bicubic(const pixel_view *source, int width, int height, uint8_t *out);
