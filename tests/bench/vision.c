/* Times the image encoder on one batch with random weights, and one block's attention alone. Prints seconds,
 * as JSON. The encoder's time runs from pixels on the host to features in a step's rows.
 *
 * Usage: bench_vision MODEL_DIR DEVICE auto|cudnn|native ROWSxCOLUMNS...     Sizes count tokens. */
#include <stdio.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/macros.h"
#include "model/families/table.h"
#include "vision/tower.h"

enum { FIRST_SIZE_ARGUMENT = 4, N_RUNS = 5 };

typedef struct {
    model_config config;
    tower_spec spec;
    backend *backend;
    prompt_image images[MAX_PACKED_IMAGES];
    image_slice slices[MAX_PACKED_IMAGES];
    int n_images;
    tower *tower;
    bf16 *features;
    vision_attention *attention;
    image_rows rows;
} bench;

static error failure;

static _Noreturn void give_up(void)
{
    fprintf(stderr, "bench_vision: %s\n", failure.message);
    exit(1);
}

#define require(ok) ((ok) ? (void)0 : give_up())

static void *device_items(const bench *s, size_t count)
{
    void *memory = s->backend->alloc(s->backend, count * sizeof(bf16));
    require(memory || FAIL(&failure, "%s has too little memory", s->backend->name));
    return memory;
}

static void add_image(bench *s, const char *size)
{
    char *end;
    long n_rows = strtol(size, &end, 10), n_columns = *end == 'x' ? strtol(end + 1, &end, 10) : 0;
    require((!*end && MIN(n_rows, n_columns) > 0 && MAX(n_rows, n_columns) <= 256) ||
            FAIL(&failure, "%s is not a size such as 15x20", size));
    size_t cell = (size_t)s->config.vision.patch * s->config.vision.merge;
    size_t n_bytes = cell * cell * n_rows * n_columns * N_COLOURS;
    prompt_image *image = &s->images[s->n_images];
    *image = (prompt_image){.n_rows = (int)n_rows, .n_columns = (int)n_columns, .pixels = xmalloc(n_bytes)};
    for (size_t i = 0; i < n_bytes; i++)
        image->pixels[i] = (uint8_t)random_at(s->n_images, i);
    int n_tokens = prompt_image_tokens(image);
    s->slices[s->n_images++] = (image_slice){image, 0, n_tokens, s->spec.max_step_tokens};
    s->spec.max_step_tokens += n_tokens;
    s->spec.max_image_tokens = MAX(s->spec.max_image_tokens, n_tokens);
}

static int ascending(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

/* After a run that warms up. */
static double median_seconds(bench *s, void (*work)(bench *s))
{
    int64_t times_us[1 + N_RUNS];
    for (int i = 0; i <= N_RUNS; i++) {
        int64_t begin = clock_us();
        work(s);
        require(s->backend->finish(s->backend, &failure));
        times_us[i] = clock_us() - begin;
    }
    qsort(times_us + 1, N_RUNS, sizeof *times_us, ascending);
    int64_t median_us = times_us[1 + N_RUNS / 2];
    return (double)median_us / 1e6;
}

static void encode(bench *s)
{
    for (int i = 0; i < s->n_images; i++) {
        uint64_t unseen = tower_n_encoded(s->tower) + i;
        memcpy(&s->images[i].content, &unseen, sizeof unseen);
    }
    size_t plane_items = (size_t)s->spec.max_step_tokens * s->config.width;
    require(tower_features(s->tower, s->slices, s->n_images, s->features, plane_items, &failure));
}

static double time_encoder(bench *s)
{
    size_t n_planes = 1 + s->config.vision.n_deepstack;
    s->features = device_items(s, n_planes * s->spec.max_step_tokens * s->config.width);
    s->tower = tower_open(s->backend, &s->spec, &failure);
    require(s->tower);
    double seconds = median_seconds(s, encode);
    tower_close(s->tower);
    s->backend->release(s->backend, s->features);
    return seconds;
}

static void attend_in_each_block(bench *s)
{
    for (int i = 0; i < s->config.vision.n_layers; i++)
        require(s->attention->run(s->attention, &s->rows, &failure));
}

/* Largest first, as the tower packs them. */
static void pack_rows(bench *s, int cell_patches)
{
    int64_t sizes[MAX_PACKED_IMAGES];
    for (int i = 0; i < s->n_images; i++)
        sizes[i] = s->slices[i].n_tokens;
    qsort(sizes, s->n_images, sizeof *sizes, ascending);
    s->rows.n_images = s->n_images;
    for (int i = 0; i < s->n_images; i++)
        s->rows.starts[i + 1] = s->rows.starts[i] + (int)sizes[s->n_images - 1 - i] * cell_patches;
}

static void report_attention(bench *s)
{
    const vision_config *v = &s->config.vision;
    backend *b = s->backend;
    int cell_patches = v->merge * v->merge, n_rows = s->spec.max_step_tokens * cell_patches;
    size_t n_items = (size_t)n_rows * v->width;
    vision_attention_spec spec = {device_items(s, 3 * n_items),
                                  device_items(s, n_items),
                                  n_rows,
                                  v->n_heads,
                                  v->width / v->n_heads,
                                  s->spec.max_image_tokens * cell_patches};
    s->attention = b->vision->attention_open(b, s->spec.attention, &spec, &failure);
    require(s->attention);
    bf16 *noise = xcalloc(3 * n_items, sizeof *noise);
    for (size_t i = 0; i < 3 * n_items; i++)
        noise[i] = matrix_random_item(0, i, sqrtf(3)); /* a variance of 1 */
    b->upload(b, spec.qkv, noise, 3 * n_items * sizeof *noise);
    free(noise);
    pack_rows(s, cell_patches);
    printf("\"attention\": %g, \"name\": \"%s\"", median_seconds(s, attend_in_each_block) / v->n_layers,
           s->attention->name);
    s->attention->close(s->attention);
    b->release(b, spec.qkv);
    b->release(b, spec.out);
}

int main(int argc, char **argv)
{
    static const char *const kinds[] = {"auto", "cudnn", "native"};
    bench s = {.spec = {.config = &s.config, .attention = -1}};
    for (size_t i = 0; argc > FIRST_SIZE_ARGUMENT && i < COUNT_OF(kinds); i++)
        if (strcmp(argv[3], kinds[i]) == 0)
            s.spec.attention = (int)i;
    require((s.spec.attention >= 0 && argc <= FIRST_SIZE_ARGUMENT + MAX_PACKED_IMAGES) ||
            FAIL(&failure, "usage: bench_vision MODEL_DIR DEVICE auto|cudnn|native ROWSxCOLUMNS..."));
    require(model_config_load(argv[1], NULL, &s.config, &failure) &&
            (s.config.vision.n_layers || FAIL(&failure, "%s takes no images", argv[1])));
    for (int i = FIRST_SIZE_ARGUMENT; i < argc; i++)
        add_image(&s, argv[i]);
    backend_limits text_model = {
        1, 1, 64, 64, s.config.width, .n_heads = 1, .n_kv_heads = 1, .qk_dim = 64, .v_dim = 64};
    s.backend = backend_open(argv[2], 0, &failure);
    require(s.backend && s.backend->prepare(s.backend, &text_model, &failure));
    printf("{\"encoder\": %g, ", time_encoder(&s));
    report_attention(&s);
    puts("}");
    s.backend->close(s.backend);
    return 0;
}
