#include "image/image.h"

#include <math.h>

#include "base/macros.h"
#include "image/codec.h"
#include "image/exif.h"
#include "image/resize.h"

typedef struct {
    const char *name, *signature;
    size_t offset;
    const image_codec *codec; /* NULL for one that is known only so that it can be refused by name */
} file_format;

/* Clients often give the wrong media type, so only the bytes count. */
static const file_format FORMATS[] = {
    {"JPEG", "\xff\xd8\xff", 0, &JPEG_CODEC},
    {"PNG", "\x89PNG\r\n\x1a\n", 0, &PNG_CODEC},
    {"WebP", "WEBP", 8, &WEBP_CODEC},
    {"GIF", "GIF8", 0, &GIF_CODEC},
    {"BMP", "BM", 0, NULL},
    {"TIFF", "II*", 0, NULL},
    {"TIFF", "MM", 0, NULL},
    {"AVIF", "ftypavi", 4, NULL},
    {"HEIC", "ftyphei", 4, NULL},
    {"video", "ftyp", 4, NULL},
    {"PDF", "%PDF", 0, NULL},
    {"SVG or HTML", "<", 0, NULL},
};

static bool refuse(const file_format *format, error *err)
{
    error_prefix(err, "it cannot be read as %s", format->name);
    return false;
}

/* NULL unless the picture is one that may be decoded. */
static const file_format *read_header(image_file file, image_header *h, error *err)
{
    const file_format *format = FORMATS, *end = FORMATS + COUNT_OF(FORMATS);
    while (format < end && !file_has_at(file, format->offset, format->signature, strlen(format->signature)))
        format++;
    if (format == end || !format->codec)
        error_set(err, "it is %s, and only JPEG, PNG, WebP and GIF are supported",
                  format < end ? format->name : (file.length ? "of no known format" : "empty"));
    else if (!format->codec->read_header(file, h, err))
        refuse(format, err);
    else if ((uint64_t)h->width * h->height > IMAGE_MAX_PIXELS)
        error_set(err, "it has %u x %u pixels, and the limit is %d in all", h->width, h->height,
                  IMAGE_MAX_PIXELS);
    else if (MAX(h->width, h->height) > (uint64_t)IMAGE_MAX_ASPECT * MIN(h->width, h->height))
        error_set(err, "it has %u x %u pixels, and one side may be at most %d times the other", h->width,
                  h->height, IMAGE_MAX_ASPECT);
    else
        return format;
    return NULL;
}

/* The `smart_resize` of Qwen's image processors, step for step, so that it rounds alike. */
static void fit_grid(double width, double height, const image_sizing *sizing, prompt_image *out)
{
    double side = sizing->cell_side, n_rows = rint(height / side), n_columns = rint(width / side);
    double area = n_rows * n_columns * side * side;
    if (area > sizing->max_pixels) {
        double shrinking = sqrt(height * width / sizing->max_pixels);
        n_rows = fmax(1, floor(height / shrinking / side));
        n_columns = fmax(1, floor(width / shrinking / side));
    } else if (area < sizing->min_pixels) {
        double growth = sqrt(sizing->min_pixels / (height * width));
        n_rows = ceil(height * growth / side);
        n_columns = ceil(width * growth / side);
    }
    out->n_rows = (int)n_rows;
    out->n_columns = (int)n_columns;
}

size_t image_measure(image_file file, const image_sizing *sizing, prompt_image *out, error *err)
{
    image_header h;
    if (!read_header(file, &h, err))
        return 0;
    bool transpose = exif_orientation(h.exif).transpose;
    fit_grid(transpose ? h.height : h.width, transpose ? h.width : h.height, sizing, out);
    return (size_t)h.width * h.height;
}

static pixel_view view_upright(const image_header *h, const uint8_t *rgb)
{
    orientation turn = exif_orientation(h->exif);
    pixel_view v = {rgb, (int)h->width, (int)h->height, IMAGE_CHANNELS, (ptrdiff_t)h->width * IMAGE_CHANNELS};
    if (turn.reverse_columns) {
        v.first += (v.width - 1) * v.column_step;
        v.column_step = -v.column_step;
    }
    if (turn.reverse_rows) {
        v.first += (v.height - 1) * v.row_step;
        v.row_step = -v.row_step;
    }
    return turn.transpose ? (pixel_view){v.first, v.height, v.width, v.row_step, v.column_step} : v;
}

static digest digest_of(const prompt_image *image, size_t n_bytes)
{
    sha256 *hash = sha256_create();
    sha256_add(hash, (int32_t[]){image->n_rows, image->n_columns}, 2 * sizeof(int32_t));
    sha256_add(hash, image->pixels, n_bytes);
    digest content = sha256_finish(hash);
    sha256_free(hash);
    return content;
}

/* From RGBA to RGB, in place. Dropping alpha would show the colour under it, and ink on black is lost. */
static void put_on_white(uint8_t *pixels, size_t n_pixels)
{
    const uint8_t *from = pixels;
    for (size_t i = 0; i < n_pixels; i++, from += RGBA_CHANNELS) {
        unsigned alpha = from[IMAGE_CHANNELS];
        for (int c = 0; c < IMAGE_CHANNELS; c++)
            *pixels++ = (uint8_t)((from[c] * alpha + UINT8_MAX * (UINT8_MAX - alpha) + 127) / UINT8_MAX);
    }
}

bool image_prepare(image_file file, int cell_side, prompt_image *image, error *err)
{
    image_header header;
    const file_format *format = read_header(file, &header, err);
    if (!format)
        return false;
    size_t n_pixels = (size_t)header.width * header.height;
    uint8_t *stored = xcalloc(n_pixels, format->codec->with_alpha ? RGBA_CHANNELS : IMAGE_CHANNELS);
    bool ok = format->codec->decode(file, &header, stored, err) || refuse(format, err);
    if (ok && format->codec->with_alpha)
        put_on_white(stored, n_pixels);
    if (ok) {
        pixel_view upright = view_upright(&header, stored);
        size_t n_bytes = image_bytes(image, cell_side);
        image->pixels = xmalloc(n_bytes);
        resize_bicubic(&upright, image->n_columns * cell_side, image->n_rows * cell_side, image->pixels);
        image->content = digest_of(image, n_bytes);
    }
    free(stored);
    return ok;
}
