#include "tests/kernels/harness.h"

#define F32_TOLERANCE 1e-4

typedef struct {
    int count, n_out, n_in, max_rows;
    bool f32_out;
    weight_format format;
    gated_activation activation;
    bool codes_rows; /* on a CPU too */
} shape;

/* Rows and heads lie a little apart, so that a wrong stride or a stray write shows. */
static matmul_op spaced_op(const matrix *weights, const shape *s)
{
    matmul_op op = {.weights = weights, .f32_out = s->f32_out, .n_rows = s->max_rows};
    op.in_step = s->n_in + WIDTH_ALIGN;
    op.out_step = s->n_out + 2 * WIDTH_ALIGN;
    op.in_stride = s->count * op.in_step + WIDTH_ALIGN;
    op.out_stride = s->count * op.out_step + WIDTH_ALIGN;
    return op;
}

static rig *start_for(void **state, const shape *s)
{
    backend_limits limits = small_model_limits;
    limits.max_rows = s->max_rows;
    rig *r = rig_start(state, &limits);
    if (s->codes_rows && !r->b->is_gpu)
        r->b->codes_rows = r->other_threads->codes_rows = true;
    return r;
}

static tensor poisoned_output(rig *r, const matmul_op *op)
{
    return tensor_poisoned(r, (size_t)op->n_rows * op->out_stride, op->f32_out ? DTYPE_F32 : DTYPE_BF16);
}

/* On buffers of its own, since preparing may overwrite them. */
static void prepare(rig *r, matmul_op op)
{
    error err;
    op.in = tensor_poisoned(r, (size_t)op.n_rows * op.in_stride, DTYPE_BF16).device;
    op.out = poisoned_output(r, &op).device;
    assert_ok(r->b->matmul_prepare(r->b, &op, &err), err);
}

static tensor multiply(rig *r, backend *b, matmul_op op, const tensor *in, int first_row, int n_rows)
{
    op.n_rows = n_rows;
    op.in = (const bf16 *)in->device + (size_t)first_row * op.in_stride;
    tensor out = poisoned_output(r, &op);
    op.out = out.device;
    b->matmul(b, &op);
    tensor_download(r, &out);
    return out;
}

static void check_row(rig *r, const matmul_op *op, const bf16 *weights, const tensor *in, const tensor *out,
                      size_t row)
{
    const matrix *m = op->weights;
    double *expected = rig_host(r, m->n_out, sizeof *expected), *x = rig_host(r, m->n_in, sizeof *x);
    double tolerance = (op->f32_out ? F32_TOLERANCE : BF16_TOLERANCE) + fp8_sum_tolerance(r, m);
    for (int head = 0; head < m->count; head++) {
        size_t in_at = row * op->in_stride + head * op->in_step,
               out_at = row * op->out_stride + head * op->out_step;
        for (int k = 0; k < m->n_in; k++)
            x[k] = tensor_at(in, in_at + k);
        round_as_input(r, m, x);
        for (int n = 0; n < m->n_out; n++) {
            expected[n] = 0;
            for (int k = 0; k < m->n_in; k++)
                expected[n] += x[k] * bf16_to_float(*weights++);
        }
        assert_close(out, out_at, expected, m->n_out, tolerance);
        assert_untouched(out, out_at + m->n_out, op->out_step - m->n_out);
    }
}

static void check_against_twin(void **state, const shape *s)
{
    rig *r = start_for(state, s);
    test_matrix weights = test_matrix_random_in(r, s->format, s->count, s->n_out, s->n_in, 1);
    matmul_op op = spaced_op(weights.device, s);
    prepare(r, op);
    tensor in = tensor_random_bf16(r, (size_t)s->max_rows * op.in_stride, 1);
    tensor out = multiply(r, r->b, op, &in, 0, s->max_rows);
    for (int row = 0; row < s->max_rows; row++)
        check_row(r, &op, weights.host, &in, &out, row);
}

static void products_match_the_plain_twin(void **state)
{
    static const shape shapes[] = {
        {1, 8, 8, 1, false},      {1, 24, 40, 7, false},    {1, 200, 136, 13, false},
        {1, 72, 1544, 65, false}, {1, 136, 72, 401, false},
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        check_against_twin(state, &shapes[i]);
}

static void f32_products_keep_their_precision(void **state)
{
    check_against_twin(state, &(shape){1, 1000, 264, 9, true});
    check_against_twin(state, &(shape){1, 40, 8, 199, true});
}

static void each_head_has_its_own_matrix(void **state)
{
    check_against_twin(state, &(shape){5, 40, 24, 11, false});
    check_against_twin(state, &(shape){3, 128, 512, 100, false});
    check_against_twin(state, &(shape){4, 72, 128, 140, true});
}

static int next_row_count(int n_rows)
{
    return n_rows < 18 ? n_rows + 1 : n_rows * 5 / 3 + 1;
}

static void check_promise(void **state, const shape *s)
{
    rig *r = start_for(state, s);
    test_matrix weights = test_matrix_random_in(r, s->format, s->count, s->n_out, s->n_in, 1);
    matmul_op op = spaced_op(weights.device, s);
    prepare(r, op);
    tensor in = tensor_random_bf16(r, (size_t)s->max_rows * op.in_stride, 1);
    for (int i = 0; i < op.in_stride; i++)
        tensor_set(&in, op.in_stride + i, NAN);
    tensor_upload(r, &in);
    tensor whole = multiply(r, r->b, op, &in, 0, s->max_rows);
    check_row(r, &op, weights.host, &in, &whole, 0);
    check_row(r, &op, weights.host, &in, &whole, s->max_rows - 1);
    for (int n_rows = 0; n_rows < s->max_rows - 2; n_rows = next_row_count(n_rows)) {
        size_t first = 2 + random_below(&r->random, s->max_rows - 1 - n_rows);
        tensor part = multiply(r, n_rows % 2 ? r->b : r->other_threads, op, &in, (int)first, n_rows);
        assert_same_bits(&part, 0, &whole, first * op.out_stride, part.count);
    }
}

static void a_row_has_the_same_bits_in_any_batch(void **state)
{
    check_promise(state, &(shape){1, 200, 584, 300, false});
    check_promise(state, &(shape){1, 328, 136, 260, true});
    check_promise(state, &(shape){4, 72, 128, 130, false});
}

static void a_row_has_the_same_bits_in_any_batch_at_real_sizes(void **state)
{
    static const shape shapes[] = {
        {1, 6144, 4096, 4096, false}, {1, 4096, 12288, 4096, false}, {1, 576, 1536, 4096, false},
        {1, 576, 2048, 4096, false},  {1, 49152, 576, 512, true},    {16, 512, 128, 1024, false},
        {16, 128, 512, 1024, false},
    };
    rig_needs_gpu(state);
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        check_promise(state, &shapes[i]);
}

/* A kernel may do both steps at once, at some row counts. */
static void check_activation(void **state, const shape *s)
{
    rig *r = start_for(state, s);
    test_matrix weights = test_matrix_random_in(r, s->format, 1, s->n_out, s->n_in, 3 / sqrtf(s->n_in));
    size_t width = s->n_out / 2;
    tensor in = tensor_random_bf16(r, (size_t)s->max_rows * s->n_in, 1);
    tensor out = tensor_poisoned(r, 2 * width * s->max_rows, DTYPE_BF16);
    tensor apart = tensor_poisoned(r, width * s->max_rows, DTYPE_BF16);
    matmul_op op = {weights.device, in.device, out.device, false,
                    s->max_rows,    s->n_in,   s->n_out,   .activation = s->activation};
    prepare(r, op);
    r->b->matmul(r->b, &op);
    r->b->swiglu(r->b, &(swiglu_op){out.device, apart.device, s->max_rows, (int)width, s->activation});
    tensor_download(r, &apart);
    for (op.n_rows = 1; op.n_rows <= s->max_rows; op.n_rows = op.n_rows * 2 + 1) {
        tensor together = tensor_poisoned(r, width * op.n_rows, DTYPE_BF16);
        op.activated = together.device;
        r->b->matmul(r->b, &op);
        tensor_download(r, &together);
        assert_same_bits(&together, 0, &apart, 0, together.count);
    }
}

static void a_gated_product_has_the_bits_of_its_two_steps(void **state)
{
    check_activation(state, &(shape){1, 208, 136, 260});
    check_activation(state, &(shape){1, 272, 136, 260, false, FORMAT_FP8});
    check_activation(state, &(shape){1, 80, 96, 260, false, FORMAT_MXFP4_FOR_FP8});
    check_activation(state, &(shape){1, 48, 72, 260, false, FORMAT_BF16, {.limit = 0.75f}});
    check_activation(state, &(shape){1, 256, 128, 260, false, FORMAT_BF16, {GATE_TANH_GELU}});
    check_activation(state, &(shape){1, 256, 128, 260, false, FORMAT_FP8, {GATE_OSS, 1}});
}

static void every_format_matches_the_twin_with_the_same_bits_in_any_batch(void **state)
{
    for (const weight_format *f = coded_formats; f < coded_formats + N_CODED_FORMATS; f++) {
        check_against_twin(state, &(shape){1, 8, 32, 1, false, *f});
        check_against_twin(state, &(shape){1, 264, 416, 13, true, *f});
        check_against_twin(state, &(shape){3, 40, 96, 20, false, *f});
        check_against_twin(state, &(shape){1, 40, 2880, 3, true, *f, .codes_rows = true});
        check_promise(state, &(shape){1, 72, 288, 140, true, *f});
        check_activation(state, &(shape){1, 80, 160, 70, false, *f});
    }
}

/* Widths of whole lines, which Hopper's own kernels take. */
static void every_format_has_the_same_bits_in_any_tile(void **state)
{
    rig_needs_gpu(state);
    for (const weight_format *f = coded_formats; f < coded_formats + N_CODED_FORMATS; f++) {
        check_against_twin(state, &(shape){2, 8520, 64, 20, false, *f});
        check_promise(state, &(shape){1, 16520, 192, 600, false, *f});
        check_promise(state, &(shape){1, 2056, 1088, 1100, true, *f});
        check_against_twin(state, &(shape){1, 136, 1344, 40, false, *f});
        check_activation(state, &(shape){1, 17424, 320, 260, false, *f});
        check_activation(state, &(shape){1, 784, 1344, 260, false, *f});
    }
}

static void a_gated_product_has_the_bits_of_its_two_steps_at_a_real_size(void **state)
{
    rig_needs_gpu(state);
    check_activation(state, &(shape){1, 24560, 1024, 260});
    check_activation(state, &(shape){1, 16880, 576, 260});
    check_activation(state, &(shape){1, 6128, 1024, 520});
    check_activation(state, &(shape){1, 12288, 512, 1030, false, FORMAT_FP8});
}

static void e4m3_products_match_the_twin_with_the_same_bits_in_any_batch(void **state)
{
    check_against_twin(state, &(shape){1, 8, 8, 1, false, FORMAT_FP8});
    check_against_twin(state, &(shape){1, 264, 392, 13, true, FORMAT_FP8});
    check_against_twin(state, &(shape){3, 136, 256, 70, false, FORMAT_FP8});
    check_promise(state, &(shape){1, 200, 584, 300, false, FORMAT_FP8});
    check_promise(state, &(shape){1, 136, 256, 140, true, FORMAT_FP8});
}

static void e2m1_products_match_the_twin_with_the_same_bits_in_any_batch(void **state)
{
    check_against_twin(state, &(shape){1, 8, 32, 1, false, FORMAT_MXFP4_FOR_FP8});
    check_against_twin(state, &(shape){1, 264, 416, 13, true, FORMAT_MXFP4_FOR_FP8});
    check_against_twin(state, &(shape){3, 40, 96, 70, false, FORMAT_MXFP4_FOR_FP8});
    check_against_twin(state, &(shape){1, 72, 1312, 3, false, FORMAT_MXFP4_FOR_FP8});
    check_promise(state, &(shape){1, 136, 288, 300, true, FORMAT_MXFP4_FOR_FP8});
}

static void products_of_fp8_inputs_match_the_twin(void **state)
{
    check_against_twin(state, &(shape){2, 72, 392, 21, true, FORMAT_FP8, .codes_rows = true});
    check_promise(state, &(shape){1, 40, 288, 70, true, FORMAT_MXFP4_FOR_FP8, .codes_rows = true});
}

/* A norm, a gated product and the one after it. */
static tensor feed_forward(rig *r, norm_op norm, matmul_op gate_up, matmul_op down, int n_rows)
{
    tensor out = tensor_poisoned(r, (size_t)n_rows * norm.width, DTYPE_BF16);
    norm.n_rows = gate_up.n_rows = down.n_rows = n_rows;
    down.out = out.device;
    r->b->norm(r->b, &norm);
    r->b->matmul(r->b, &gate_up);
    r->b->matmul(r->b, &down);
    tensor_download(r, &out);
    return out;
}

static void codes_have_the_same_bits_whichever_kernel_makes_them(void **state)
{
    enum { WIDTH = 384, INNER = 4224, N_ROWS = 1030 };
    rig_needs_gpu(state);
    rig *r = start_for(state, &(shape){.max_rows = N_ROWS});
    norm_op norm = {.in = tensor_random_bf16(r, N_ROWS * WIDTH, 1).device,
                    .weight = tensor_random_f32(r, WIDTH, 2).device,
                    .out = tensor_poisoned(r, N_ROWS * WIDTH, DTYPE_BF16).device,
                    .width = WIDTH,
                    .in_stride = WIDTH,
                    .out_stride = WIDTH};
    matmul_op gate_up = {.weights = test_matrix_random_in(r, FORMAT_FP8, 1, 2 * INNER, WIDTH, 0.2f).device,
                         .in = norm.out,
                         .n_rows = N_ROWS,
                         .in_stride = WIDTH,
                         .out_stride = 2 * INNER,
                         .activated = tensor_poisoned(r, N_ROWS * INNER, DTYPE_BF16).device};
    matmul_op down = {.weights = test_matrix_random_in(r, FORMAT_FP8, 1, WIDTH, INNER, 0.1f).device,
                      .in = gate_up.activated,
                      .n_rows = N_ROWS,
                      .in_stride = INNER,
                      .out_stride = WIDTH};
    prepare(r, gate_up);
    prepare(r, down);
    tensor apart = feed_forward(r, norm, gate_up, down, N_ROWS);
    assert_true(isnormal(tensor_at(&apart, 0)));
    for (int n_rows = N_ROWS; n_rows > 0 && r->b->codes_rows; n_rows /= 2) {
        norm.coded = gate_up.coded_in = rig_coded_rows(r, N_ROWS, WIDTH);
        down.coded_in = gate_up.coded_activated = rig_coded_rows(r, N_ROWS, INNER);
        down.in = gate_up.activated = tensor_poisoned(r, N_ROWS * INNER, DTYPE_BF16).device;
        tensor fused = feed_forward(r, norm, gate_up, down, n_rows);
        assert_same_bits(&fused, 0, &apart, 0, fused.count);
    }
}

static void coded_rows_have_the_same_bits_in_any_batch_at_real_sizes(void **state)
{
    rig_needs_gpu(state);
    check_promise(state, &(shape){1, 6144, 4096, 4096, false, FORMAT_FP8});
    check_promise(state, &(shape){1, 2112, 7168, 1024, false, FORMAT_FP8});
    check_promise(state, &(shape){1, 4096, 2048, 1024, false, FORMAT_MXFP4_FOR_FP8});
    check_promise(state, &(shape){1, 4096, 2304, 40, false, FORMAT_FP8});
    check_promise(state, &(shape){1, 8192, 640, 40, false, FORMAT_MXFP4_FOR_FP8});
    check_promise(state, &(shape){8, 1024, 1024, 1100, false, FORMAT_FP8});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(products_match_the_plain_twin),
        cmocka_unit_test(f32_products_keep_their_precision),
        cmocka_unit_test(each_head_has_its_own_matrix),
        cmocka_unit_test(a_row_has_the_same_bits_in_any_batch),
        cmocka_unit_test(a_row_has_the_same_bits_in_any_batch_at_real_sizes),
        cmocka_unit_test(a_gated_product_has_the_bits_of_its_two_steps),
        cmocka_unit_test(a_gated_product_has_the_bits_of_its_two_steps_at_a_real_size),
        cmocka_unit_test(e4m3_products_match_the_twin_with_the_same_bits_in_any_batch),
        cmocka_unit_test(e2m1_products_match_the_twin_with_the_same_bits_in_any_batch),
        cmocka_unit_test(products_of_fp8_inputs_match_the_twin),
        cmocka_unit_test(codes_have_the_same_bits_whichever_kernel_makes_them),
        cmocka_unit_test(every_format_matches_the_twin_with_the_same_bits_in_any_batch),
        cmocka_unit_test(every_format_has_the_same_bits_in_any_tile),
        cmocka_unit_test(coded_rows_have_the_same_bits_in_any_batch_at_real_sizes),
    };
    return run_kernel_tests(tests);
}
