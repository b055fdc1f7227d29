/* The input is an image's file. What is measured must fill its grid, or be refused with a reason. */
#include <glob.h>

#include "image/image.h"
#include "tests/fuzz/fuzz.h"

/* Larger pictures are valid, but slow. */
enum { MAX_DECODED_PIXELS = 1 << 18 };

static void run(text_span input)
{
    static const image_sizing SIZING = {.cell_side = 6, .min_pixels = 200, .max_pixels = 2000};
    image_file file = {(const uint8_t *)input.data, input.length};
    prompt_image image = {0};
    error err = {0};
    size_t n_pixels = image_measure(file, &SIZING, &image, &err);
    CHECK(n_pixels ? n_pixels <= IMAGE_MAX_PIXELS && image.n_rows > 0 && image.n_columns > 0 : *err.message);
    if (n_pixels && n_pixels <= MAX_DECODED_PIXELS)
        CHECK(image_prepare(file, SIZING.cell_side, &image, &err) ? image.pixels != NULL : *err.message);
    free(image.pixels);
}

static void setup(void)
{
    glob_t found;
    CHECK(glob("tests/data/images/*.{jpg,png,webp}", GLOB_BRACE, NULL, &found) == 0);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        buf file = {0};
        CHECK(file_read_text(found.gl_pathv[i], 1 << 20, &file, &(error){0}));
        fuzz_seed(&file);
        buf_free(&file);
    }
    globfree(&found);
}

FUZZ_PART('f', setup, run, NULL)
