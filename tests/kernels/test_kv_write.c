#include "tests/kernels/harness.h"

enum { N_ROWS = 139, N_SEQUENCES = 3, LENGTH = 200, PADDING_ROW = 9, GAP = 8 };

#define EPS 0.01f

static void angles_match_the_plain_twin_at_far_positions(void **state)
{
    enum { N_PAIRS = 20 };
    static const int32_t positions[] = {0, 1, NO_POSITION, 63, 4097, 163839, 1000003};
    rig *r = rig_start(state, NULL);
    float frequencies[N_PAIRS];
    for (int i = 0; i < N_PAIRS; i++)
        frequencies[i] = powf(10000, -(float)i / N_PAIRS);
    tensor out = tensor_poisoned(r, COUNT_OF(positions) * 2 * N_PAIRS, DTYPE_F32);
    rope_angles_op op = {
        .positions = rig_upload(r, positions, sizeof positions),
        .frequencies = rig_upload(r, frequencies, sizeof frequencies),
        .out = out.device,
        .n_rows = COUNT_OF(positions),
        .n_pairs = N_PAIRS,
        .scale = 1.25f,
    };
    r->b->rope_angles(r->b, &op);
    tensor_download(r, &out);
    for (size_t row = 0; row < COUNT_OF(positions); row++) {
        double expected[2 * N_PAIRS];
        for (int i = 0; i < N_PAIRS; i++) {
            double angle = (float)MAX(positions[row], 0) * frequencies[i];
            expected[i] = cos(angle) * op.scale;
            expected[N_PAIRS + i] = sin(angle) * op.scale;
        }
        assert_close(&out, row * 2 * N_PAIRS, expected, 2 * N_PAIRS, 1e-6);
    }
}

typedef struct {
    int n_heads, head_dim;
    bool normed;
    int rotate_from, cache_column;
} span_shape;

typedef struct {
    span_shape spans[MAX_KV_SPANS];
    int row_width, n_pairs;
    bool adjacent_pairs;
    fp8_row fp8;
} layer_shape;

/* The spans lie side by side in `rows`, as they do after a fused projection. */
typedef struct {
    const layer_shape *shape;
    page_tables pages;
    int32_t positions[N_ROWS], tables[N_ROWS];
    int stride, first_column[MAX_KV_SPANS];
    tensor rows, angles, norms[MAX_KV_SPANS];
} batch;

static batch make_batch(rig *r, const layer_shape *shape)
{
    batch t = {.shape = shape,
               .pages = page_tables_shuffled(r, (int[]){LENGTH, LENGTH, LENGTH}, N_SEQUENCES)};
    const int32_t *places = rig_shuffled(r, LENGTH);
    for (int row = 0; row < N_ROWS; row++) {
        t.positions[row] = row == PADDING_ROW ? NO_POSITION : places[row];
        t.tables[row] = t.pages.tables[row % N_SEQUENCES];
    }
    for (int i = 0; i < MAX_KV_SPANS; i++) {
        t.first_column[i] = t.stride;
        t.stride += shape->spans[i].n_heads * shape->spans[i].head_dim + GAP;
        t.norms[i] = tensor_random_f32(r, shape->spans[i].head_dim, 2);
    }
    t.rows = tensor_random_bf16(r, N_ROWS * t.stride, 2);
    t.angles = tensor_random_f32(r, N_ROWS * 2 * shape->n_pairs, 1);
    return t;
}

typedef struct {
    tensor rows, cache;
} written;

static written write_in_steps(rig *r, backend *b, const batch *t, fp8_row fp8, int step)
{
    const layer_shape *shape = t->shape;
    size_t row_items = kv_row_bytes(&(paged_kv){.row_width = shape->row_width, .fp8 = fp8}) / sizeof(bf16);
    written w = {tensor_clone(r, &t->rows),
                 tensor_poisoned(r, (size_t)t->pages.n_pages * PAGE_TOKENS * row_items, DTYPE_BF16)};
    const int32_t *positions = rig_upload(r, t->positions, sizeof t->positions);
    const int32_t *tables = rig_upload(r, t->tables, sizeof t->tables);
    for (int first = 0; first < N_ROWS; first += step) {
        kv_write_op op = {
            .kv = {w.cache.device, shape->row_width, positions + first, tables + first, t->pages.device_pages,
                   fp8},
            .n_spans = MAX_KV_SPANS,
            .n_rows = MIN(step, N_ROWS - first),
            .angles = (float *)t->angles.device + first * 2 * shape->n_pairs,
            .n_pairs = shape->n_pairs,
            .adjacent_pairs = shape->adjacent_pairs,
            .eps = EPS,
        };
        for (int i = 0; i < MAX_KV_SPANS; i++) {
            const span_shape *s = &shape->spans[i];
            op.spans[i] = (kv_span){
                .rows = (bf16 *)w.rows.device + first * t->stride + t->first_column[i],
                .stride = t->stride,
                .n_heads = s->n_heads,
                .head_dim = s->head_dim,
                .norm = s->normed ? t->norms[i].device : NULL,
                .rotate_from = s->rotate_from,
                .cache_column = s->cache_column,
            };
        }
        b->kv_write(b, &op);
    }
    tensor_download(r, &w.rows);
    tensor_download(r, &w.cache);
    return w;
}

static void head_twin(const batch *t, int span, int row, size_t first_item, double *out)
{
    const span_shape *s = &t->shape->spans[span];
    double squares = 0;
    for (int i = 0; i < s->head_dim; i++) {
        out[i] = tensor_at(&t->rows, first_item + i);
        squares += out[i] * out[i];
    }
    for (int i = 0; i < s->head_dim && s->normed; i++)
        out[i] *= tensor_at(&t->norms[span], i) / sqrt(squares / s->head_dim + EPS);
    int n_pairs = t->shape->n_pairs;
    for (int i = 0; i < n_pairs && s->rotate_from != NOT_ROTATED; i++) {
        double *x = out + s->rotate_from + (t->shape->adjacent_pairs ? 2 * i : i);
        double *y = x + (t->shape->adjacent_pairs ? 1 : n_pairs), old_x = *x;
        double cosine = tensor_at(&t->angles, row * 2 * n_pairs + i);
        double sine = tensor_at(&t->angles, (row * 2 + 1) * n_pairs + i);
        *x = old_x * cosine - *y * sine;
        *y = *y * cosine + old_x * sine;
    }
}

/* Poisons again what it has checked in the cache, so that only stray writes remain. */
static void check_span(const batch *t, const written *w, int span, int row)
{
    const span_shape *s = &t->shape->spans[span];
    size_t cache_row = page_tables_row(&t->pages, row % N_SEQUENCES, t->positions[row]);
    size_t at = (size_t)row * t->stride + t->first_column[span];
    for (int head = 0; head < s->n_heads; head++, at += s->head_dim) {
        double expected[MAX_LATENT_RANK] = {0};
        head_twin(t, span, row, at, expected);
        if (s->cache_column == NOT_CACHED) {
            assert_close(&w->rows, at, expected, s->head_dim, BF16_TOLERANCE);
            continue;
        }
        size_t cached_at = cache_row * t->shape->row_width + s->cache_column + head * s->head_dim;
        assert_close(&w->cache, cached_at, expected, s->head_dim, BF16_TOLERANCE);
        memset((bf16 *)w->cache.host + cached_at, 0xff, s->head_dim * sizeof(bf16));
    }
    assert_same_bits(&w->rows, at, &t->rows, at, GAP);
}

static written write_alike_in_any_steps(rig *r, const batch *t, fp8_row fp8)
{
    written whole = write_in_steps(r, r->b, t, fp8, N_ROWS);
    for (int step = 1; step <= 7; step += 6) {
        written parts = write_in_steps(r, r->other_threads, t, fp8, step);
        assert_same_bits(&parts.rows, 0, &whole.rows, 0, whole.rows.count);
        assert_same_bits(&parts.cache, 0, &whole.cache, 0, whole.cache.count);
    }
    return whole;
}

/* FP8 rows are the portable coding of BF16 rows, byte for byte, at sizes from 2^-69 to 2^69. */
static void check_fp8(rig *r, const layer_shape *shape)
{
    const fp8_row *f = &shape->fp8;
    batch t = make_batch(r, shape);
    for (size_t i = 0; i < t.rows.count; i++)
        tensor_set(&t.rows, i,
                   ldexpf((float)tensor_at(&t.rows, i), (int)(i / t.stride + i / 96 % 3) - N_ROWS / 2));
    written plain = write_in_steps(r, r->b, &t, (fp8_row){0}, N_ROWS),
            coded = write_alike_in_any_steps(r, &t, *f);
    tensor expected = tensor_poisoned(r, coded.cache.count, DTYPE_BF16);
    for (int row = 0; row < N_ROWS; row++) {
        if (row == PADDING_ROW)
            continue;
        size_t cache_row = page_tables_row(&t.pages, row % N_SEQUENCES, t.positions[row]);
        const bf16 *channels = (const bf16 *)plain.cache.host + cache_row * shape->row_width;
        char *to = (char *)expected.host + cache_row * f->row_bytes;
        fp8_row_store(f, to, 0, channels, f->n_coded);
        fp8_row_store(f, to, f->n_coded, channels + f->n_coded, shape->row_width - f->n_coded);
    }
    assert_same_bits(&coded.cache, 0, &expected, 0, expected.count);
    assert_same_bits(&coded.rows, 0, &plain.rows, 0, plain.rows.count);
}

static void check_layer(void **state, const layer_shape *shape)
{
    rig *r = rig_start(state, NULL);
    batch t = make_batch(r, shape);
    written whole = write_alike_in_any_steps(r, &t, (fp8_row){0});
    for (int row = 0; row < N_ROWS; row++)
        for (int span = 0; span < MAX_KV_SPANS && row != PADDING_ROW; span++)
            check_span(&t, &whole, span, row);
    assert_untouched(&whole.cache, 0, whole.cache.count);
    check_fp8(r, shape);
}

static void grouped_heads_are_rotated_and_cached(void **state)
{
    span_shape q = {9, 64, false, 0, NOT_CACHED}, k = {3, 64, false, 0, 0},
               v = {3, 64, false, NOT_ROTATED, 192};
    check_layer(state,
                &(layer_shape){{q, k, v}, .row_width = 384, .n_pairs = 32, .fp8 = fp8_row_for_gqa(3, 64)});
}

static void heads_are_normalised_before_they_are_rotated(void **state)
{
    span_shape q = {6, 40, true, 0, NOT_CACHED}, k = {2, 40, true, 0, 0}, v = {2, 40, false, NOT_ROTATED, 80};
    check_layer(state,
                &(layer_shape){{q, k, v}, .row_width = 160, .n_pairs = 20, .fp8 = fp8_row_for_gqa(2, 40)});
}

static void latent_rows_take_adjacent_pairs(void **state)
{
    span_shape q = {5, 192, false, 128, NOT_CACHED}, latent = {1, 512, true, NOT_ROTATED, 0};
    span_shape rope = {1, 64, false, 0, 512};
    check_layer(state, &(layer_shape){{q, latent, rope},
                                      .row_width = 576,
                                      .n_pairs = 32,
                                      .adjacent_pairs = true,
                                      .fp8 = fp8_row_for_mla(512, 64)});
}

static void a_window_row_is_coded_groups_and_then_plain_channels(void **state)
{
    span_shape q = {3, 512, true, 448, NOT_CACHED}, plain = {1, 64, false, 0, 448};
    span_shape coded = {7, WINDOW_FP8_GROUP, false, NOT_ROTATED, 0};
    check_layer(state, &(layer_shape){{q, plain, coded},
                                      .row_width = 512,
                                      .n_pairs = 32,
                                      .adjacent_pairs = true,
                                      .fp8 = fp8_row_of(448, WINDOW_FP8_GROUP, 64)});
}

static void pairs_may_lie_far_apart_in_wide_heads(void **state)
{
    span_shape q = {3, 200, true, 0, NOT_CACHED}, k = {2, 200, true, 0, 0},
               v = {2, 200, false, NOT_ROTATED, 400};
    check_layer(state,
                &(layer_shape){{q, k, v}, .row_width = 800, .n_pairs = 100, .fp8 = fp8_row_for_gqa(2, 200)});
}

static void a_latent_may_end_within_a_group(void **state)
{
    for (int rank = 72; rank <= 200; rank += 128) {
        span_shape q = {5, 24, false, 16, NOT_CACHED}, latent = {1, rank, true, NOT_ROTATED, 0};
        span_shape rope = {1, 8, false, 0, rank};
        check_layer(state, &(layer_shape){{q, latent, rope},
                                          .row_width = rank + 8,
                                          .n_pairs = 4,
                                          .fp8 = fp8_row_for_mla(rank, 8)});
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(angles_match_the_plain_twin_at_far_positions),
        cmocka_unit_test(grouped_heads_are_rotated_and_cached),
        cmocka_unit_test(heads_are_normalised_before_they_are_rotated),
        cmocka_unit_test(latent_rows_take_adjacent_pairs),
        cmocka_unit_test(a_window_row_is_coded_groups_and_then_plain_channels),
        cmocka_unit_test(pairs_may_lie_far_apart_in_wide_heads),
        cmocka_unit_test(a_latent_may_end_within_a_group),
    };
    return run_kernel_tests(tests);
}
