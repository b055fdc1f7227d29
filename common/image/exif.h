/* How a camera was held. Private to this folder. */
#pragma once

#include "image/image.h"

/* What may come before the data proper. */
#define EXIF_MARK "Exif\0\0"

enum { EXIF_MARK_BYTES = sizeof EXIF_MARK - 1 };

/* What makes a picture upright: its stored columns and rows are reversed first, and then exchanged. */
typedef struct {
    bool reverse_columns, reverse_rows, transpose;
} orientation;

/* Data that is damaged, or says nothing of it, leaves the picture as it is stored. */
orientation exif_orientation(image_file exif);
