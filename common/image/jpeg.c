/* JPEG through libjpeg-turbo's libjpeg API, which, unlike TurboJPEG, tells one warning from another. */
#include <setjmp.h>
#include <stdio.h>

#include <jerror.h>
#include <jpeglib.h>

#include "image/codec.h"
#include "image/exif.h"

/* Encoders write about ten scans. Each may take a few bytes, yet is a pass over the whole picture. */
enum { MAX_SCANS = 100 };
enum { MARKER = 0xff, START_OF_SCAN = 0xda, INKS = 4 };

typedef struct {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    error *err;
} reader;

static void on_error(j_common_ptr jpeg)
{
    reader *r = jpeg->client_data;
    char message[JMSG_LENGTH_MAX];
    r->errors.format_message(jpeg, message);
    error_set(r->err, "%s", message);
    longjmp(r->escape, 1);
}

/* After these warnings the library makes pixels up. Others, such as of padding, are common and harmless. */
static void on_message(j_common_ptr jpeg, int level)
{
    int code = jpeg->err->msg_code;
    if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE ||
                      code == JWRN_MUST_RESYNC))
        on_error(jpeg);
}

static void on_progress(j_common_ptr jpeg)
{
    reader *r = jpeg->client_data;
    if (r->jpeg.input_scan_number <= MAX_SCANS)
        return;
    error_set(r->err, "it has more than %d scans", MAX_SCANS);
    longjmp(r->escape, 1);
}

/* Inks are stored inverted, as Adobe's programs write them. The rounding is Pillow's. */
static void inks_to_rgb(const uint8_t *inks, size_t n_pixels, uint8_t *rgb)
{
    for (size_t i = 0; i < n_pixels; i++, inks += INKS)
        for (int c = 0; c < IMAGE_CHANNELS; c++)
            *rgb++ = inks[3] - ((255 - inks[c]) * inks[3] + 127) / 255;
}

static void read_rows(j_decompress_ptr jpeg, uint8_t *rgb)
{
    bool has_inks = jpeg->num_components == INKS;
    jpeg->out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(jpeg);
    JSAMPARRAY inks = jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, jpeg->output_width * INKS, 1);
    for (; jpeg->output_scanline < jpeg->output_height; rgb += (size_t)jpeg->output_width * IMAGE_CHANNELS) {
        jpeg_read_scanlines(jpeg, has_inks ? inks : &rgb, 1);
        if (has_inks)
            inks_to_rgb(inks[0], jpeg->output_width, rgb);
    }
}

/* Without `rgb` it stops after the header. */
static bool read_file(reader *r, image_file file, uint8_t *rgb)
{
    r->jpeg.client_data = r;
    r->jpeg.err = jpeg_std_error(&r->errors);
    r->errors.error_exit = on_error;
    r->errors.emit_message = on_message;
    r->progress.progress_monitor = on_progress;
    if (setjmp(r->escape))
        return false;
    jpeg_create_decompress(&r->jpeg);
    r->jpeg.progress = &r->progress;
    jpeg_mem_src(&r->jpeg, file.bytes, file.length);
    jpeg_read_header(&r->jpeg, TRUE);
    if (rgb)
        read_rows(&r->jpeg, rgb);
    return true;
}

/* The library could keep such segments, but takes quadratic time over a file that is full of them. */
static image_file find_exif(image_file file)
{
    for (size_t at = 2; at + 4 <= file.length;) {
        const uint8_t *segment = file.bytes + at;
        if (segment[0] != MARKER || segment[1] == MARKER || !segment[1]) {
            at++; /* padding */
            continue;
        }
        size_t end = at + 2 + read_number(segment + 2, 2, true);
        if (segment[1] == START_OF_SCAN || end > file.length)
            break;
        if (segment[1] == JPEG_APP0 + 1 &&
            file_has_at((image_file){segment, end - at}, 4, EXIF_MARK, EXIF_MARK_BYTES))
            return (image_file){segment + 4, end - at - 4};
        at = end;
    }
    return (image_file){0};
}

static bool read_header(image_file file, image_header *out, error *err)
{
    reader r = {.err = err};
    bool ok = read_file(&r, file, NULL);
    *out = (image_header){r.jpeg.image_width, r.jpeg.image_height, find_exif(file)};
    jpeg_destroy_decompress(&r.jpeg);
    return ok;
}

static bool decode(image_file file, const image_header *header, uint8_t *rgb, error *err)
{
    (void)header;
    reader r = {.err = err};
    bool ok = read_file(&r, file, rgb);
    jpeg_destroy_decompress(&r.jpeg);
    return ok;
}

const image_codec JPEG_CODEC = {.read_header = read_header, .decode = decode};
