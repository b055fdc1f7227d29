#include "tests/kernels/harness.h"

enum { N_ROUNDS = 20, POISONED_ROW = 2 };

/* Large, so that one in the wrong place shows. */
#define EPS 0.003f
#define NORM_EPS 0.02f

typedef struct {
    int n_rows, width;
    bool first, seeded, last, emits_streams;
} shape;

/* What the operation writes. */
typedef struct {
    tensor streams, mixes, out;
} outcome;

typedef struct {
    rig *rig;
    shape sh;
    int out_width;
    tensor in, seeds, project, base, scale, norm;
    outcome before;
} scene;

static scene scene_start(void **state, shape sh)
{
    backend_limits limits = small_model_limits;
    limits.qk_dim = limits.v_dim = 0;
    limits.width = sh.width;
    limits.window_dim = limits.max_window_keys = 128;
    rig *r = rig_start(state, &limits);
    size_t n_items = (size_t)sh.n_rows * sh.width, n_weights = sh.last ? N_STREAMS : STREAM_WEIGHTS;
    scene s = {.rig = r, .sh = sh, .out_width = sh.width * (sh.emits_streams ? 1 + N_STREAMS : 1)};
    s.in = tensor_random_bf16(r, n_items, 1);
    tensor_set(&s.in, POISONED_ROW * sh.width, NAN);
    tensor_upload(r, &s.in);
    s.seeds = tensor_random_bf16(r, n_items * (1 + N_STREAMS), 1);
    s.project = tensor_random_f32(r, n_weights * N_STREAMS * sh.width, 2 / sqrtf((float)sh.width));
    s.base = tensor_random_f32(r, n_weights, 1);
    s.scale = tensor_random_f32(r, sh.last ? 1 : 3, 2);
    s.norm = tensor_random_f32(r, sh.width, 2);
    s.before.streams = sh.first ? tensor_poisoned(r, n_items * N_STREAMS, DTYPE_BF16)
                                : tensor_random_bf16(r, n_items * N_STREAMS, 1);
    s.before.mixes = sh.first ? tensor_poisoned(r, sh.n_rows * STREAM_MIXES, DTYPE_F32)
                              : tensor_random_f32(r, sh.n_rows * STREAM_MIXES, 1);
    return s;
}

static outcome join_in_chunks(const scene *s, backend *b, int chunk)
{
    const shape *sh = &s->sh;
    outcome o = {tensor_clone(s->rig, &s->before.streams), tensor_clone(s->rig, &s->before.mixes),
                 tensor_poisoned(s->rig, (size_t)sh->n_rows * s->out_width, DTYPE_BF16)};
    coded_rows coded = sh->last || !rig_leaves_codes(s->rig, sh->width)
                           ? (coded_rows){0}
                           : rig_coded_rows(s->rig, sh->n_rows, sh->width);
    for (size_t row = 0; row < (size_t)sh->n_rows; row += chunk)
        b->join_streams(
            b, &(join_streams_op){
                   .in = (bf16 *)s->in.device + row * sh->width,
                   .seeds = sh->seeded ? (bf16 *)s->seeds.device + row * (1 + N_STREAMS) * sh->width : NULL,
                   .streams = (bf16 *)o.streams.device + row * N_STREAMS * sh->width,
                   .mixes = (float *)o.mixes.device + row * STREAM_MIXES,
                   .first = sh->first,
                   .last = sh->last,
                   .project = s->project.device,
                   .base = s->base.device,
                   .scale = s->scale.device,
                   .norm = s->norm.device,
                   .out = (bf16 *)o.out.device + row * s->out_width,
                   .emits_streams = sh->emits_streams,
                   .coded = coded_rows_from(coded, row),
                   .n_rows = MIN(chunk, sh->n_rows - (int)row),
                   .width = sh->width,
                   .n_rounds = N_ROUNDS,
                   .eps = EPS,
                   .norm_eps = NORM_EPS});
    tensor_download(s->rig, &o.streams);
    tensor_download(s->rig, &o.mixes);
    tensor_download(s->rig, &o.out);
    assert_codes_of(s->rig, coded, &o.out);
    return o;
}

static double plain_stream(const scene *s, size_t row, int to, int column)
{
    int width = s->sh.width;
    double x = tensor_at(&s->in, row * width + column);
    if (s->sh.first)
        return x +
               (s->sh.seeded ? tensor_at(&s->seeds, (row * (1 + N_STREAMS) + 1 + to) * width + column) : 0);
    x *= tensor_at(&s->before.mixes, row * STREAM_MIXES + to);
    for (int from = 0; from < N_STREAMS; from++)
        x += tensor_at(&s->before.mixes, row * STREAM_MIXES + (1 + from) * N_STREAMS + to) *
             tensor_at(&s->before.streams, (row * N_STREAMS + from) * width + column);
    return x;
}

static double size_of(const double *x, int count)
{
    double squares = 0;
    for (int i = 0; i < count; i++)
        squares += x[i] * x[i];
    return sqrt(squares / count + NORM_EPS);
}

static void plain_logits(const scene *s, const double *streams, double *m)
{
    int whole = N_STREAMS * s->sh.width;
    double size = size_of(streams, whole);
    for (size_t i = 0; i < s->base.count; i++) {
        double product = 0;
        for (int j = 0; j < whole; j++)
            product += tensor_at(&s->project, i * whole + j) * streams[j];
        m[i] = tensor_at(&s->scale, MIN(i / N_STREAMS, 2)) * product / size + tensor_at(&s->base, i);
    }
}

static void divide_by_sums(double *mix, bool of_rows, double eps)
{
    double sums[N_STREAMS] = {0};
    for (int i = 0; i < N_STREAMS * N_STREAMS; i++)
        sums[of_rows ? i / N_STREAMS : i % N_STREAMS] += mix[i];
    for (int i = 0; i < N_STREAMS * N_STREAMS; i++)
        mix[i] /= sums[of_rows ? i / N_STREAMS : i % N_STREAMS] + eps;
}

static void plain_mixes(const double *m, double *mixes)
{
    double *mix = mixes + N_STREAMS;
    for (int i = 0; i < STREAM_MIXES; i++)
        mixes[i] = i < N_STREAMS ? 2 / (1 + exp(-m[N_STREAMS + i])) : exp(m[N_STREAMS + i]);
    divide_by_sums(mix, true, 0);
    for (int i = 0; i < N_STREAMS * N_STREAMS; i++)
        mix[i] += EPS;
    for (int turn = 1; turn < 2 * N_ROUNDS; turn++)
        divide_by_sums(mix, turn % 2 == 0, EPS);
}

static void check_row(const scene *s, const outcome *o, size_t row)
{
    int width = s->sh.width, whole = N_STREAMS * width;
    double *out = rig_host(s->rig, width + whole, sizeof *out), *streams = out + width;
    double m[STREAM_WEIGHTS] = {0}, mixes[STREAM_MIXES];
    for (int i = 0; i < whole; i++)
        streams[i] = plain_stream(s, row, i / width, i % width);
    assert_close(&o->streams, row * whole, streams, whole, BF16_TOLERANCE);
    for (int i = 0; i < whole; i++)
        streams[i] = tensor_at(&o->streams, row * whole + i);
    plain_logits(s, streams, m);
    for (int i = 0; i < whole; i++)
        out[i % width] += (1 / (1 + exp(-m[i / width])) + EPS) * streams[i];
    double size = size_of(out, width);
    for (int i = 0; i < width; i++)
        out[i] *= tensor_at(&s->norm, i) / size;
    assert_close(&o->out, row * s->out_width, out, s->out_width, BF16_TOLERANCE);
    plain_mixes(m, mixes);
    if (s->sh.last)
        assert_same_bits(&o->mixes, row * STREAM_MIXES, &s->before.mixes, row * STREAM_MIXES, STREAM_MIXES);
    else
        assert_close(&o->mixes, row * STREAM_MIXES, mixes, STREAM_MIXES, 1e-4);
}

static void check_join(void **state, shape sh)
{
    scene s = scene_start(state, sh);
    outcome whole = join_in_chunks(&s, s.rig->b, sh.n_rows);
    for (int row = 0; row < sh.n_rows; row++)
        if (row != POISONED_ROW)
            check_row(&s, &whole, row);
    for (int chunk = 1; chunk < sh.n_rows; chunk += sh.n_rows / 2) {
        outcome cut = join_in_chunks(&s, s.rig->other_threads, chunk);
        assert_same_bits(&whole.streams, 0, &cut.streams, 0, cut.streams.count);
        assert_same_bits(&whole.mixes, 0, &cut.mixes, 0, cut.mixes.count);
        assert_same_bits(&whole.out, 0, &cut.out, 0, cut.out.count);
    }
}

static void streams_are_mixed_and_give_the_next_mixes(void **state)
{
    check_join(state, (shape){35, 328});
    check_join(state, (shape){4, 8});
    check_join(state, (shape){9, 640});
}

static void the_first_join_reads_no_streams(void **state)
{
    check_join(state, (shape){5, 72, .first = true});
    check_join(state, (shape){5, 72, .first = true, .seeded = true});
}

static void the_last_join_makes_no_mixes_and_may_emit_the_streams(void **state)
{
    check_join(state, (shape){5, 72, .last = true});
    check_join(state, (shape){5, 264, .last = true, .emits_streams = true});
}

static void streams_are_joined_at_real_sizes(void **state)
{
    rig_needs_gpu(state);
    check_join(state, (shape){300, 4096});
    check_join(state, (shape){20, 7168});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(streams_are_mixed_and_give_the_next_mixes),
        cmocka_unit_test(the_first_join_reads_no_streams),
        cmocka_unit_test(the_last_join_makes_no_mixes_and_may_emit_the_streams),
        cmocka_unit_test(streams_are_joined_at_real_sizes),
    };
    return run_kernel_tests(tests);
}
