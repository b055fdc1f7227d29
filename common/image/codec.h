/* What each file format provides. Private to this folder. */
#pragma once

#include "image/image.h"

typedef struct {
    uint32_t width, height; /* as stored, before any turning */
    image_file exif;        /* empty if there is none */
} image_header;

typedef struct {
    /* Takes no memory that grows with the picture. */
    bool (*read_header)(image_file file, image_header *out, error *err);

    /* Into zeroed rows of the header's size. Colour profiles are ignored, as they are by transformers. */
    bool (*decode)(image_file file, const image_header *header, uint8_t *pixels, error *err);
    bool with_alpha; /* its pixels are RGBA, not RGB */
} image_codec;

enum { RGBA_CHANNELS = 4 };

extern const image_codec JPEG_CODEC, PNG_CODEC, WEBP_CODEC, GIF_CODEC;

static inline bool file_has_at(image_file file, size_t offset, const char *bytes, size_t length)
{
    return file.length >= offset + length && memcmp(file.bytes + offset, bytes, length) == 0;
}

static inline uint32_t read_number(const uint8_t *bytes, int n_bytes, bool big_endian)
{
    uint32_t value = 0;
    for (int i = 0; i < n_bytes; i++)
        value = value << 8 | bytes[big_endian ? i : n_bytes - 1 - i];
    return value;
}
