#include "tests/kernels/fp8_twin.h"
#include "tests/kernels/passes.h"

enum { FIRST_COLUMN = 8 };

#define EPS 0.01f

typedef struct {
    int width, n_pairs, ratio;
    bool overlaps;
    int first, end; /* positions */
    fp8_row fp8;
} shape;

typedef struct {
    shape sh;
    sequences s;
    compress_op op;
    int n_values;
    tensor bias, norm, frequencies;
} scene;

static scene scene_make(rig *r, shape sh)
{
    scene c = {.sh = sh, .n_values = (1 + sh.overlaps) * sh.width};
    paged_kv rows = {.row_width = sh.width, .fp8 = sh.fp8, .ratio = sh.ratio};
    c.s = sequences_make(r, sh.first, sh.end, rows, (1 + sh.overlaps) * sh.ratio,
                         (FIRST_COLUMN + 2 * c.n_values) * (int)sizeof(bf16));
    for (size_t i = 0; i < N_INPUTS * c.s.ring.fresh_bytes / sizeof(bf16); i++)
        ((bf16 *)c.s.slots)[i] = bf16_from_float(rig_uniform(r, 3));
    c.bias = tensor_random_f32(r, sh.ratio * c.n_values, 2);
    c.norm = tensor_random_f32(r, sh.width, 2);
    c.frequencies = tensor_random_f32(r, sh.n_pairs, 1);
    c.op = (compress_op){.first_column = FIRST_COLUMN,
                         .overlaps = sh.overlaps,
                         .bias = c.bias.device,
                         .norm = c.norm.device,
                         .frequencies = c.frequencies.device,
                         .n_pairs = sh.n_pairs,
                         .eps = EPS};
    return c;
}

static void compress(void *context, const pass *p)
{
    scene *c = context;
    compress_op op = c->op;
    op.at = p->at, op.inputs = p->ring, op.out = p->compressed;
    c->s.rig->b->compress(c->s.rig->b, &op);
}

static double plain_pool(const scene *c, int start, int channel)
{
    int ratio = c->sh.ratio;
    double sum = 0, mass = 0;
    for (int token = MAX(0, start - c->sh.overlaps * ratio); token < start + ratio; token++) {
        const char *slot = c->s.slots + token % N_DISTINCT * c->s.ring.fresh_bytes;
        int column = channel + (c->sh.overlaps && token >= start ? c->sh.width : 0);
        double weight = exp(dtype_read(slot, DTYPE_BF16, FIRST_COLUMN + c->n_values + column) +
                            tensor_at(&c->bias, token % ratio * c->n_values + column));
        sum += weight * dtype_read(slot, DTYPE_BF16, FIRST_COLUMN + column);
        mass += weight;
    }
    return sum / mass;
}

static void plain_row(const scene *c, int start, double *out)
{
    int width = c->sh.width;
    double squares = 0;
    for (int i = 0; i < width; i++) {
        out[i] = plain_pool(c, start, i);
        squares += out[i] * out[i];
    }
    for (int i = 0; i < width; i++)
        out[i] *= tensor_at(&c->norm, i) / sqrt(squares / width + EPS);
    for (int i = 0; i < c->sh.n_pairs; i++) {
        double *pair = out + width - 2 * (c->sh.n_pairs - i), x = pair[0], y = pair[1];
        double angle = (float)start * (float)tensor_at(&c->frequencies, i);
        pair[0] = x * cos(angle) - y * sin(angle);
        pair[1] = y * cos(angle) + x * sin(angle);
    }
}

static void play(scene *c)
{
    sequences_play(&c->s, compress, c);
    tensor_download(c->s.rig, &c->s.pool);
}

static void check_plain_rows(scene *c)
{
    const shape *sh = &c->sh;
    size_t row_bytes = sh->width * sizeof(bf16);
    for (int i = sh->first / sh->ratio; i < sh->end / sh->ratio; i++) {
        double expected[MAX_LATENT_RANK];
        plain_row(c, i * sh->ratio, expected);
        tensor row = {.host = sequences_compressed_row(&c->s, WHOLE, i), .type = DTYPE_BF16};
        assert_close(&row, 0, expected, sh->width, BF16_TOLERANCE);
        for (int way = 1; way < N_WAYS; way++)
            assert_memory_equal(sequences_compressed_row(&c->s, way, i), row.host, row_bytes);
    }
    tensor unfinished = {.host = sequences_compressed_row(&c->s, DRAFTED, sh->end / sh->ratio),
                         .type = DTYPE_BF16};
    if (sh->ratio < PAGE_TOKENS)
        assert_untouched(&unfinished, 0, sh->width);
}

static void check_coded_rows(const scene *coded, const scene *plain)
{
    const shape *sh = &coded->sh;
    const fp8_row *f = &sh->fp8;
    char *expected = rig_host(coded->s.rig, f->row_bytes, 1);
    for (int i = sh->first / sh->ratio; i < sh->end / sh->ratio; i++) {
        const bf16 *channels = (const bf16 *)sequences_compressed_row(&plain->s, WHOLE, i);
        fp8_row_store(f, expected, 0, channels, f->n_coded);
        fp8_row_store(f, expected, f->n_coded, channels + f->n_coded, sh->width - f->n_coded);
        for (int way = 0; way < N_WAYS; way++)
            for (int j = 0; j < sh->width; j++)
                assert_true(row_channel(f, sequences_compressed_row(&coded->s, way, i), j) ==
                            row_channel(f, expected, j));
    }
}

/* BF16 rows match the plain twin, and FP8 rows from the same inputs are exactly their codes. */
static void check_rows(void **state, shape sh)
{
    rig *r = rig_start(state, NULL);
    uint64_t seed = r->random;
    scene coded = scene_make(r, sh);
    r->random = seed;
    sh.fp8 = (fp8_row){0};
    scene plain = scene_make(r, sh);
    play(&coded);
    play(&plain);
    check_plain_rows(&plain);
    check_coded_rows(&coded, &plain);
}

static void overlapping_rows_pool_the_tokens_before_them_too(void **state)
{
    check_rows(state, (shape){512, 32, 4, true, 0, 75, fp8_row_of(448, WINDOW_FP8_GROUP, 64)});
}

static void a_key_is_one_group_with_its_rotary_channels(void **state)
{
    check_rows(state, (shape){128, 32, 4, true, 8181, 8231, fp8_row_of(128, 128, 0)});
    check_rows(state, (shape){72, 4, 4, true, 0, 23, fp8_row_of(72, 72, 0)});
}

static void a_row_may_pool_more_tokens_than_a_page_has(void **state)
{
    check_rows(state, (shape){512, 32, 128, false, 120, 262, fp8_row_of(448, WINDOW_FP8_GROUP, 64)});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(overlapping_rows_pool_the_tokens_before_them_too),
        cmocka_unit_test(a_key_is_one_group_with_its_rotary_channels),
        cmocka_unit_test(a_row_may_pool_more_tokens_than_a_page_has),
    };
    return run_kernel_tests(tests);
}
