/* PNG through libspng. Of a 16-bit sample it keeps the high byte. */
#include <spng.h>

#include "image/codec.h"

enum { SIGNATURE_BYTES = 8, CHUNK_FRAME_BYTES = 12 /* length, type and checksum */ };
enum { MAX_METADATA_BYTES = 32 << 20 }; /* once inflated */

static spng_ctx *open_file(image_file file)
{
    spng_ctx *png = spng_ctx_new(0);
    CHECK(png && spng_set_png_buffer(png, file.bytes, file.length) == 0 &&
          spng_set_chunk_limits(png, MAX_METADATA_BYTES, MAX_METADATA_BYTES) == 0);
    return png;
}

static bool close_file(spng_ctx *png, int status, error *err)
{
    spng_ctx_free(png);
    return !status || FAIL(err, "%s", spng_strerror(status));
}

/* It may follow the pixels, which the library would have to decode first. */
static image_file find_exif(image_file file)
{
    for (size_t at = SIGNATURE_BYTES; at + CHUNK_FRAME_BYTES <= file.length;) {
        size_t length = read_number(file.bytes + at, 4, true), end = at + CHUNK_FRAME_BYTES + length;
        if (end <= file.length && file_has_at(file, at + 4, "eXIf", 4))
            return (image_file){file.bytes + at + 8, length};
        at = end;
    }
    return (image_file){0};
}

static bool read_header(image_file file, image_header *out, error *err)
{
    struct spng_ihdr ihdr = {0};
    spng_ctx *png = open_file(file);
    int status = spng_get_ihdr(png, &ihdr);
    *out = (image_header){ihdr.width, ihdr.height, find_exif(file)};
    return close_file(png, status, err);
}

static bool decode(image_file file, const image_header *header, uint8_t *rgba, error *err)
{
    spng_ctx *png = open_file(file);
    size_t n_bytes = (size_t)header->width * header->height * RGBA_CHANNELS;
    return close_file(png, spng_decode_image(png, rgba, n_bytes, SPNG_FMT_RGBA8, SPNG_DECODE_TRNS), err);
}

const image_codec PNG_CODEC = {.read_header = read_header, .decode = decode, .with_alpha = true};
