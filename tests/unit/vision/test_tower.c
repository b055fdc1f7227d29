#include "vision/tower.h"

#include "base/alloc.h"
#include "base/macros.h"
#include "model/families/table.h"
#include "tests/unit/unit.h"

enum { N_REFERENCE_IMAGES = 3, N_REFERENCE_TOKENS = 32, LARGEST = 21, MAX_ROWS = 200, MAX_IMAGES = 100 };

#define UNEVEN "tests/data/tower/uneven"

typedef struct {
    model_config config;
    safetensors *files;
    backend *b;
    tower_spec spec;
    tower *t;
    bf16 *out;
    size_t plane_items, n_items;
    prompt_image images[MAX_IMAGES];
    int n_images;
} bench;

/* The pixels of make_tower_features.py, each raised by `tint`. */
static prompt_image *add_image(bench *s, int n_rows, int n_columns, int tint)
{
    size_t cell = (size_t)s->config.vision.patch * s->config.vision.merge;
    size_t n_bytes = cell * cell * n_rows * n_columns * N_COLOURS;
    prompt_image *image = &s->images[s->n_images++];
    *image =
        (prompt_image){.position = 7, .n_rows = n_rows, .n_columns = n_columns, .pixels = xmalloc(n_bytes)};
    memcpy(&image->content, &s->n_images, sizeof s->n_images);
    for (size_t i = 0; i < n_bytes; i++)
        image->pixels[i] = (uint8_t)(i * i / 7 % 251 + tint);
    return image;
}

static void reopen(bench *s, int max_step_tokens)
{
    error err;
    tower_close(s->t);
    s->spec.max_step_tokens = max_step_tokens;
    assert_ok(s->t = tower_open(s->b, &s->spec, &err), err);
}

/* On a GPU if there is one. */
static bench *open_bench(const char *folder, int max_step_tokens)
{
    error err;
    bench *s = xcalloc(1, sizeof *s);
    assert_ok(model_config_load(folder, NULL, &s->config, &err), err);
    assert_ok(s->files = safetensors_open(folder, &err), err);
    assert_ok(s->b = backend_open("auto", 2, &err), err);
    backend_limits text_model = {
        1, 1, 64, 64, s->config.width, .n_heads = 1, .n_kv_heads = 1, .qk_dim = 64, .v_dim = 64};
    assert_ok(s->b->prepare(s->b, &text_model, &err), err);
    s->spec = (tower_spec){&s->config, s->files, VISION_ATTENTION_AUTO, .max_image_tokens = LARGEST};
    reopen(s, max_step_tokens);
    s->plane_items = (size_t)MAX_ROWS * s->config.width;
    s->n_items = (1 + s->config.vision.n_deepstack) * s->plane_items;
    s->out = s->b->alloc(s->b, s->n_items * sizeof *s->out);
    add_image(s, 1, 1, 0);
    add_image(s, 2, 5, 0);
    add_image(s, 7, 3, 0);
    return s;
}

static void close_bench(bench *s)
{
    for (int i = 0; i < s->n_images; i++)
        free(s->images[i].pixels);
    s->b->release(s->b, s->out);
    tower_close(s->t);
    s->b->close(s->b);
    safetensors_close(s->files);
    free(s);
}

static void run(bench *s, const image_slice *slices, int n_slices)
{
    error err;
    assert_ok(tower_features(s->t, slices, n_slices, s->out, s->plane_items, &err), err);
}

static image_slice whole(const prompt_image *image, int first_row)
{
    return (image_slice){image, 0, prompt_image_tokens(image), first_row};
}

/* The first images, one after another, in calls of at most `per_call`. */
static void run_whole(bench *s, int n_images, int per_call)
{
    image_slice slices[MAX_IMAGES];
    for (int i = 0, row = 0; i < n_images; row += slices[i++].n_tokens)
        slices[i] = whole(&s->images[i], row);
    for (int i = 0; i < n_images; i += per_call)
        run(s, slices + i, MIN(per_call, n_images - i));
}

/* Returns the planes, and sets them to zero. */
static bf16 *take_planes(bench *s)
{
    error err;
    bf16 *planes = xcalloc(s->n_items, sizeof *planes), *zeros = xcalloc(s->n_items, sizeof *zeros);
    s->b->download(s->b, planes, s->out, s->n_items * sizeof *planes);
    s->b->upload(s->b, s->out, zeros, s->n_items * sizeof *zeros);
    free(zeros);
    assert_ok(s->b->finish(s->b, &err), err);
    return planes;
}

static void assert_planes(bench *s, const bf16 *wanted)
{
    bf16 *planes = take_planes(s);
    assert_memory_equal(planes, wanted, s->n_items * sizeof *planes);
    free(planes);
}

static void check_features(const safetensors *references, const char *folder)
{
    bench *s = open_bench(folder, N_REFERENCE_TOKENS);
    int n_planes = 1 + s->config.vision.n_deepstack, width = s->config.width;
    error err;
    tensor wanted;
    assert_ok(safetensors_find(references, strrchr(folder, '/') + 1, n_planes * N_REFERENCE_TOKENS, width,
                               &wanted, &err),
              err);
    run_whole(s, N_REFERENCE_IMAGES, N_REFERENCE_IMAGES);
    bf16 *planes = take_planes(s);
    for (size_t row = 0; row < (size_t)n_planes * N_REFERENCE_TOKENS; row++) {
        const bf16 *got =
            planes + row / N_REFERENCE_TOKENS * s->plane_items + row % N_REFERENCE_TOKENS * width;
        double squares = 0, errors = 0;
        for (int i = 0; i < width; i++) {
            double value = dtype_read(wanted.data, wanted.type, row * width + i);
            squares += value * value;
            errors += pow(bf16_to_float(got[i]) - value, 2);
        }
        /* BF16 activations cost up to 0.01. */
        if (!(sqrt(errors / squares) < 0.02))
            fail_msg("%s: row %zu is off by %g of its length", folder, row, sqrt(errors / squares));
    }
    free(planes);
    close_bench(s);
}

static void features_match_transformers(void **state)
{
    (void)state;
    static const char *const folders[] = {"tests/data/vision/qwen3-vl", "tests/data/vision/qwen3-vl-moe",
                                          "tests/data/vision/qwen3-5", "tests/data/vision/qwen3-5-moe",
                                          UNEVEN};
    error err;
    safetensors *references;
    assert_ok(references = safetensors_open("tests/data/tower", &err), err);
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        check_features(references, folders[i]);
    safetensors_close(references);
}

static void features_do_not_depend_on_the_pack(void **state)
{
    (void)state;
    bench *s = open_bench(UNEVEN, LARGEST);
    while (s->n_images < MAX_IMAGES)
        add_image(s, 1, 1 + s->n_images % 2, s->n_images);
    run_whole(s, MAX_IMAGES, 1);
    bf16 *alone = take_planes(s);
    reopen(s, MAX_ROWS);
    run_whole(s, MAX_IMAGES, MAX_IMAGES);
    assert_planes(s, alone);
    assert_int_equal(tower_n_encoded(s->t), MAX_IMAGES);
    free(alone);
    close_bench(s);
}

static void an_image_is_encoded_once_however_it_is_sliced(void **state)
{
    (void)state;
    bench *s = open_bench(UNEVEN, 4);
    prompt_image copy = s->images[2];
    run(s, (image_slice[]){whole(&copy, 5)}, 1);
    bf16 *wanted = take_planes(s);
    reopen(s, 4);
    run(s, (image_slice[]){{&s->images[2], 2, 1, 7}, {&copy, 0, 2, 5}}, 2);
    copy.pixels = NULL;
    for (int token = 3; token < LARGEST; token += 3)
        run(s, &(image_slice){&copy, token, 3, 5 + token}, 1);
    assert_planes(s, wanted);
    assert_int_equal(tower_n_encoded(s->t), 1);
    free(wanted);
    close_bench(s);
}

static void one_step_may_touch_more_images_than_the_cache_holds(void **state)
{
    (void)state;
    enum { COUNT = 7 };
    bench *s = open_bench(UNEVEN, COUNT);
    image_slice slices[COUNT];
    for (int i = 0; i < COUNT; i++) {
        slices[i] = (image_slice){add_image(s, 3, 7, i), 2 * i, 1, COUNT - i};
        run(s, &slices[i], 1);
    }
    bf16 *wanted = take_planes(s);
    run(s, slices, COUNT);
    assert_planes(s, wanted);
    assert_int_equal(tower_n_encoded(s->t), 2 * COUNT - 2); /* the last two were still there */
    free(wanted);
    close_bench(s);
}

static void the_image_that_was_used_longest_ago_is_forgotten(void **state)
{
    (void)state;
    static const struct {
        int image, n_encoded;
    } uses[] = {{0, 1}, {1, 2}, {0, 2}, {2, 3}, {0, 3}, {1, 4}, {0, 4}};
    bench *s = open_bench(UNEVEN, 1);
    const prompt_image *images[] = {&s->images[2], add_image(s, 3, 7, 1), add_image(s, 3, 7, 2)};
    for (size_t i = 0; i < COUNT_OF(uses); i++) {
        run(s, &(image_slice){images[uses[i].image], 0, 1, 0}, 1);
        assert_int_equal(tower_n_encoded(s->t), uses[i].n_encoded);
    }
    close_bench(s);
}

static void images_that_cannot_be_encoded_are_refused(void **state)
{
    (void)state;
    bench *s = open_bench(UNEVEN, 1);
    error err;
    prompt_image bare = s->images[0];
    bare.pixels = NULL;
    assert_false(tower_features(s->t, &(image_slice){&bare, 0, 1, 0}, 1, s->out, s->plane_items, &err));
    assert_contains(err.message, "at token 7 came without its pixels");
    image_slice large = {add_image(s, 2, 11, 0), 0, 1, 0};
    assert_false(tower_features(s->t, &large, 1, s->out, s->plane_items, &err));
    assert_contains(err.message, "has 22 tokens, and this worker encodes at most 21");
    run_whole(s, 1, 1);
    assert_int_equal(tower_n_encoded(s->t), 1);
    close_bench(s);
}

static void measuring_counts_memory_and_names_a_missing_tensor(void **state)
{
    (void)state;
    bench *s = open_bench(UNEVEN, 1);
    error err;
    size_t loaded, random;
    assert_ok(tower_measure(&s->spec, &loaded, &err), err);
    tower_spec without_files = s->spec;
    without_files.files = NULL;
    assert_ok(tower_measure(&without_files, &random, &err), err);
    assert_int_equal(loaded, random);
    assert_true(loaded > 2 * 216 * 216 * sizeof(bf16)); /* the two mergers' first matrices */
    s->config.vision.n_layers++;
    assert_false(tower_measure(&s->spec, &loaded, &err));
    assert_contains(err.message, "model.visual.blocks.2.norm1.weight");
    assert_null(tower_open(s->b, &s->spec, &err));
    close_bench(s);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(features_match_transformers),
        cmocka_unit_test(features_do_not_depend_on_the_pack),
        cmocka_unit_test(an_image_is_encoded_once_however_it_is_sliced),
        cmocka_unit_test(one_step_may_touch_more_images_than_the_cache_holds),
        cmocka_unit_test(the_image_that_was_used_longest_ago_is_forgotten),
        cmocka_unit_test(images_that_cannot_be_encoded_are_refused),
        cmocka_unit_test(measuring_counts_memory_and_names_a_missing_tensor),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
