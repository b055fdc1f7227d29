#include <stdio.h>

#include "base/file.h"
#include "image/image.h"
#include "tests/unit/unit.h"

static const image_sizing QWEN = {.cell_side = 32, .min_pixels = 1 << 16, .max_pixels = 1 << 24};

static buf read_sample(const char *name, const char *ending)
{
    char path[128];
    snprintf(path, sizeof path, "tests/data/images/%s%s", name, ending);
    buf bytes = {0};
    error err;
    assert_ok(file_read_text(path, 1 << 20, &bytes, &err), err);
    return bytes;
}

static image_file file_of(const buf *bytes)
{
    return (image_file){(const uint8_t *)bytes->data, bytes->length};
}

static int number_at(const json_t *list, size_t index)
{
    return (int)json_integer_value(json_array_get(list, index));
}

static image_sizing sizing_of(const json_t *reference)
{
    image_sizing s;
    assert_int_equal(json_unpack((json_t *)reference, "{si,si,si}", "cell_side", &s.cell_side, "min_pixels",
                                 &s.min_pixels, "max_pixels", &s.max_pixels),
                     0);
    return s;
}

static prompt_image prepare(const char *name, const image_sizing *sizing)
{
    buf bytes = read_sample(name, "");
    prompt_image image = {0};
    error err;
    if (!image_measure(file_of(&bytes), sizing, &image, &err) ||
        !image_prepare(file_of(&bytes), sizing->cell_side, &image, &err))
        fail_msg("%s: %s", name, err.message);
    buf_free(&bytes);
    return image;
}

static void every_form_is_within_one_level_of_transformers(void **state)
{
    image_sizing sizing = sizing_of(*state);
    const char *name;
    json_t *files = json_object_get(*state, "files"), *grid;
    assert_true(json_object_size(files) > 30);
    json_object_foreach(files, name, grid)
    {
        prompt_image image = prepare(name, &sizing);
        buf wanted = read_sample(name, ".rgb");
        if (image.n_rows != number_at(grid, 0) || image.n_columns != number_at(grid, 1))
            fail_msg("%s: a grid of %d by %d", name, image.n_rows, image.n_columns);
        assert_int_equal(image_bytes(&image, sizing.cell_side), wanted.length);
        for (size_t i = 0; i < wanted.length; i++)
            if (abs(image.pixels[i] - (uint8_t)wanted.data[i]) > 1)
                fail_msg("%s: byte %zu is %d, not %d", name, i, image.pixels[i], (uint8_t)wanted.data[i]);
        free(image.pixels);
        buf_free(&wanted);
    }
}

/* baseline.jpg, with a header that claims another size. */
static buf claiming(int width, int height)
{
    buf bytes = read_sample("baseline.jpg", "");
    uint8_t *frame = memmem(bytes.data, bytes.length, "\xff\xc0", 2);
    memcpy(frame + 5, (uint8_t[]){height >> 8, height, width >> 8, width}, 4);
    return bytes;
}

static void grids_are_those_of_transformers(void **state)
{
    size_t i;
    json_t *row;
    json_array_foreach(json_object_get(*state, "grids"), i, row)
    {
        buf bytes = claiming(number_at(row, 0), number_at(row, 1));
        prompt_image image;
        error err;
        assert_int_equal(image_measure(file_of(&bytes), &QWEN, &image, &err),
                         number_at(row, 0) * number_at(row, 1));
        assert_int_equal(image.n_rows, number_at(row, 2));
        assert_int_equal(image.n_columns, number_at(row, 3));
        buf_free(&bytes);
    }
    assert_true(i > 60);
}

static bool same_content(const char *name, const char *other_name, const image_sizing *other_sizing)
{
    prompt_image a = prepare(name, &QWEN), b = prepare(other_name, other_sizing);
    free(a.pixels);
    free(b.pixels);
    return memcmp(&a.content, &b.content, sizeof a.content) == 0;
}

static void content_follows_the_pixels_and_not_the_file(void **state)
{
    image_sizing small = sizing_of(*state);
    assert_true(same_content("alpha.png", "deep-interlaced.png", &QWEN));
    assert_false(same_content("rgb.png", "grey.png", &QWEN));
    assert_false(same_content("baseline.jpg", "turned-3.jpg", &QWEN));
    assert_false(same_content("rgb.png", "rgb.png", &small));
}

static void expect_refusal(buf bytes, bool from_header, const char *words)
{
    prompt_image image = {0};
    error err = {0};
    bool measured = image_measure(file_of(&bytes), &QWEN, &image, &err);
    assert_int_equal(measured, !from_header);
    assert_false(measured && image_prepare(file_of(&bytes), QWEN.cell_side, &image, &err));
    assert_contains(err.message, words);
    assert_null(image.pixels);
    buf_free(&bytes);
}

static buf bytes_of(const char *text)
{
    buf bytes = {0};
    buf_append_text(&bytes, text);
    return bytes;
}

static void sizes_and_formats_are_refused_from_the_header(void **state)
{
    (void)state;
    expect_refusal(claiming(8193, 8192), true, "8193 x 8192 pixels, and the limit");
    expect_refusal(claiming(65000, 65000), true, "the limit");
    expect_refusal(claiming(2, 401), true, "200 times");
    expect_refusal(claiming(0, 0), true, "cannot be read as JPEG");
    expect_refusal(bytes_of(""), true, "empty");
    expect_refusal(bytes_of("GIF89a"), true, "cannot be read as GIF");
    expect_refusal(bytes_of("....ftypheic"), true, "it is HEIC");
    expect_refusal(bytes_of("hello"), true, "no known format");
}

static buf cut_short(const char *name)
{
    buf bytes = read_sample(name, "");
    buf_truncate(&bytes, bytes.length - 100);
    return bytes;
}

static void damage_is_refused_and_never_filled_in(void **state)
{
    (void)state;
    expect_refusal(cut_short("baseline.jpg"), false, "Premature end");
    expect_refusal(cut_short("progressive.jpg"), false, "cannot be read as JPEG");
    expect_refusal(cut_short("padded.jpg"), false, "Premature end");
    expect_refusal(claiming(530, 350), false, "premature end of data");
    expect_refusal(cut_short("rgb.png"), false, "cannot be read as PNG");
    expect_refusal(cut_short("plain.gif"), false, "cannot be read as GIF");
    expect_refusal(cut_short("lossy.webp"), true, "cannot be read as WebP");
    buf flipped = read_sample("rgb.png", "");
    flipped.data[flipped.length / 2] ^= 1;
    expect_refusal(flipped, false, "cannot be read as PNG");
}

static void a_jpeg_may_not_have_scans_without_end(void **state)
{
    (void)state;
    buf bytes = read_sample("progressive.jpg", ""), many = {0};
    const char *scan = memmem(bytes.data, bytes.length, "\xff\xda", 2);
    const char *next = memmem(scan, bytes.data + bytes.length - scan, "\xff\xc4", 2);
    buf_append(&many, bytes.data, scan - bytes.data);
    for (int i = 0; i < 200; i++)
        buf_append(&many, scan, next - scan);
    buf_append_text(&many, "\xff\xd9");
    expect_refusal(many, false, "more than 100 scans");
    buf_free(&bytes);
}

static int read_reference(void **state)
{
    error err;
    assert_ok(*state = file_read_json("tests/data/images/reference.json", &err), err);
    return 0;
}

static int free_reference(void **state)
{
    json_decref(*state);
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_form_is_within_one_level_of_transformers),
        cmocka_unit_test(grids_are_those_of_transformers),
        cmocka_unit_test(content_follows_the_pixels_and_not_the_file),
        cmocka_unit_test(sizes_and_formats_are_refused_from_the_header),
        cmocka_unit_test(damage_is_refused_and_never_filled_in),
        cmocka_unit_test(a_jpeg_may_not_have_scans_without_end),
    };
    return cmocka_run_group_tests(tests, read_reference, free_reference);
}
