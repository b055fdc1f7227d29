#include "tests/kernels/harness.h"

enum { N_OUT = 72, N_IN = 40 };

/* Reads one matrix of a stack back, by multiplying the stack with the identity. */
static tensor read_back(rig *r, const matrix *m, int index)
{
    tensor identity = tensor_poisoned(r, (size_t)m->n_in * m->count * m->n_in, DTYPE_BF16);
    tensor out = tensor_poisoned(r, (size_t)m->n_in * m->count * m->n_out, DTYPE_BF16);
    matmul_op op = {
        .weights = m,
        .in = identity.device,
        .out = out.device,
        .n_rows = m->n_in,
        .in_stride = m->count * m->n_in,
        .out_stride = m->count * m->n_out,
        .in_step = m->n_in,
        .out_step = m->n_out,
    };
    error err;
    assert_ok(r->b->matmul_prepare(r->b, &op, &err), err);
    for (size_t i = 0; i < identity.count; i++)
        tensor_set(&identity, i, i / op.in_stride == i % m->n_in);
    tensor_upload(r, &identity);
    r->b->matmul(r->b, &op);
    tensor_download(r, &out);

    tensor items = tensor_poisoned(r, (size_t)m->n_out * m->n_in, DTYPE_BF16);
    for (size_t i = 0; i < items.count; i++)
        tensor_set(&items, i,
                   (float)tensor_at(&out, i % m->n_in * op.out_stride + index * m->n_out + i / m->n_in));
    return items;
}

static void assert_holds(rig *r, const matrix *m, int index, const double *expected)
{
    tensor items = read_back(r, m, index);
    assert_close(&items, 0, expected, items.count, 0);
}

/* Loads random items from an odd address, and notes what the matrix should now hold. */
static void load_random(rig *r, matrix *m, matrix_rows rows, double *expected)
{
    size_t size = dtype_size(rows.type), count = (size_t)rows.n_rows * rows.n_cols;
    char *source = (char *)rig_host(r, count + 1, size) + 1;
    for (size_t i = 0; i < count; i++) {
        float wide = rig_uniform(r, 2);
        uint16_t half = rows.type == DTYPE_BF16 ? bf16_from_float(wide) : random_next(&r->random) & 0xbfff;
        memcpy(source + i * size, rows.type == DTYPE_F32 ? (const void *)&wide : &half, size);
        expected[(rows.first_row + i / rows.n_cols) * m->n_in + i % rows.n_cols] =
            bf16_to_float(bf16_from_float(dtype_read(source, rows.type, i)));
    }
    rows.source = source;
    r->b->matrix_load(r->b, m, &rows);
    memset(source, 0xff, count * size);
}

static void every_checkpoint_type_loads_rounded_to_bf16(void **state)
{
    static const dtype types[] = {DTYPE_BF16, DTYPE_F16, DTYPE_F32};
    rig *r = rig_start(state, NULL);
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        double expected[N_OUT * N_IN];
        matrix *m = rig_matrix(r, 1, N_OUT, N_IN);
        load_random(r, m, (matrix_rows){.n_rows = N_OUT, .n_cols = N_IN, .type = types[i]}, expected);
        assert_holds(r, m, 0, expected);
    }
}

static void partial_loads_leave_the_rest_zero(void **state)
{
    rig *r = rig_start(state, NULL);
    double zeros[N_OUT * N_IN] = {0}, expected[N_OUT * N_IN] = {0};
    matrix *m = rig_matrix(r, 3, N_OUT, N_IN);
    load_random(r, m, (matrix_rows){1, 40, 27, N_IN - 3, .type = DTYPE_F32}, expected);
    load_random(r, m, (matrix_rows){1, 8, 13, N_IN, .type = DTYPE_BF16}, expected);
    load_random(r, m, (matrix_rows){1, 24, 16, 1, .type = DTYPE_BF16}, expected);
    assert_holds(r, m, 0, zeros);
    assert_holds(r, m, 1, expected);
    assert_holds(r, m, 2, zeros);
}

static void random_weights_follow_the_shared_formula(void **state)
{
    rig *r = rig_start(state, NULL);
    matrix *m = rig_matrix(r, 3, N_OUT, N_IN);
    r->b->matrix_randomize(r->b, m, 77, 0.03f);
    for (int index = 0; index < m->count; index++) {
        double expected[N_OUT * N_IN];
        for (size_t i = 0; i < COUNT_OF(expected); i++)
            expected[i] = bf16_to_float(matrix_random_item(77, index * COUNT_OF(expected) + i, 0.03f));
        assert_holds(r, m, index, expected);
    }
}

/* Each weight by itself, so that the smallest codes count as much as the largest. */
static void assert_holds_rounded(rig *r, const matrix *m, int index, const double *expected)
{
    tensor items = read_back(r, m, index);
    for (size_t i = 0; i < items.count; i++)
        assert_close(&items, i, expected + i, 1, BF16_TOLERANCE / 2);
}

static void stacked_e4m3_tensors_each_keep_their_own_blocks(void **state)
{
    enum { N_ROWS = 440, N_COLS = 264 };
    rig *r = rig_start(state, NULL);
    double *expected = rig_host(r, N_ROWS * N_COLS, sizeof *expected);
    matrix *m = rig_matrix_in(r, FORMAT_FP8, 2, N_ROWS, N_COLS);
    load_random_codes(r, m,
                      (matrix_rows){1, 136, 259, N_COLS - 5, .type = DTYPE_E4M3, .scale_type = DTYPE_F32}, 1,
                      expected);
    load_random_codes(r, m, (matrix_rows){1, 0, 131, N_COLS, .type = DTYPE_E4M3, .scale_type = DTYPE_BF16}, 1,
                      expected);
    load_random_codes(r, m, (matrix_rows){1, 408, 24, 128, .type = DTYPE_E4M3, .scale_type = DTYPE_E8M0}, 1,
                      expected);
    assert_holds_rounded(r, m, 1, expected);
    assert_holds(r, m, 0, rig_host(r, N_ROWS * N_COLS, sizeof *expected));
}

static void stacked_e2m1_tensors_load_exactly(void **state)
{
    enum { N_COLS = 96 };
    rig *r = rig_start(state, NULL);
    double zeros[N_OUT * N_COLS] = {0}, expected[N_OUT * N_COLS] = {0};
    matrix *m = rig_matrix_in(r, FORMAT_MXFP4_FOR_FP8, 2, N_OUT, N_COLS);
    load_random_codes(r, m, (matrix_rows){1, 40, 27, N_COLS, .type = DTYPE_E2M1, .scale_type = DTYPE_E8M0}, 1,
                      expected);
    load_random_codes(r, m, (matrix_rows){1, 0, 35, 64, .type = DTYPE_E2M1, .scale_type = DTYPE_E8M0}, 1,
                      expected);
    assert_holds(r, m, 0, zeros);
    assert_holds(r, m, 1, expected);
}

static void stacked_tensors_of_every_format_keep_each_weight(void **state)
{
    enum { N_ROWS = 200, N_COLS = 160 };
    rig *r = rig_start(state, NULL);
    for (const weight_format *f = coded_formats; f < coded_formats + N_CODED_FORMATS; f++) {
        double *expected = rig_host(r, N_ROWS * N_COLS, sizeof *expected);
        matrix *m = rig_matrix_in(r, *f, 2, N_ROWS, N_COLS);
        assert_holds(r, m, 1, expected);
        matrix_rows rows = {1, 40, 147, N_COLS, .type = f->element, .scale_type = f->scale_type};
        load_random_codes(r, m, rows, 1, expected);
        rows.first_row = 0, rows.n_rows = 35;
        load_random_codes(r, m, rows, 1, expected);
        (f->element == DTYPE_E4M3 ? assert_holds_rounded : assert_holds)(r, m, 1, expected);
    }
}

static void assert_one_row_is_as_two(rig *r, const matrix *m)
{
    tensor in = tensor_random_bf16(r, 2 * m->n_in, 1), sums[2];
    matmul_op op = {
        .weights = m, .in = in.device, .f32_out = true, .in_stride = m->n_in, .out_stride = m->n_out};
    for (op.n_rows = 2; op.n_rows > 0; op.n_rows--) {
        sums[op.n_rows - 1] = tensor_poisoned(r, op.n_rows * m->n_out, DTYPE_F32);
        op.out = sums[op.n_rows - 1].device;
        r->b->matmul(r->b, &op);
        tensor_download(r, &sums[op.n_rows - 1]);
    }
    assert_same_bits(&sums[0], 0, &sums[1], 0, m->n_out);
}

static void e2m1_scales_reach_from_tiny_to_huge(void **state)
{
    enum { N_ROWS = 8, N_COLS = E2M1_BLOCK };
    static const uint8_t scales[N_ROWS] = {2, 20, 64, 100, 125, 127, 128, 240};
    uint8_t codes[N_ROWS * N_COLS / 2];
    double expected[N_ROWS * N_COLS];
    for (size_t i = 0; i < COUNT_OF(codes); i++)
        codes[i] = (uint8_t)(i % 16 * 15);
    matrix_rows rows = {0, 0, N_ROWS, N_COLS, codes, DTYPE_E2M1, scales, DTYPE_E8M0};
    for (int i = 0; i < N_ROWS * N_COLS; i++)
        expected[i] = matrix_rows_item(FORMAT_MXFP4, &rows, i / N_COLS, i % N_COLS);
    rig *r = rig_start(state, NULL);
    matrix *m = rig_matrix_in(r, FORMAT_MXFP4_FOR_FP8, 1, N_ROWS, N_COLS);
    r->b->matrix_load(r->b, m, &rows);
    assert_holds(r, m, 0, expected);
}

/* Every difference of a code and its zero times every significand, so all ties too. At the lower exponents a
 * CPU may round more coarsely, but one row must still get what it would in a batch. */
static void u4_weights_are_rounded_to_even_for_one_row_as_for_many(void **state)
{
    enum { N_ROWS = 256, N_COLS = 32, EXACT_FROM = 100 };
    static const int exponents[] = {0, 1, 8, 9, EXACT_FROM, 120, 140};
    weight_format format = FORMAT_INT4(N_COLS, true);
    uint8_t codes[N_ROWS * N_COLS / 2], zeros[N_ROWS];
    for (size_t i = 0; i < COUNT_OF(codes); i++)
        codes[i] = (uint8_t)(i % 16 * 17);
    rig *r = rig_start(state, NULL);
    for (const int *exponent = exponents; exponent < exponents + COUNT_OF(exponents); exponent++) {
        if (r->b->is_gpu && *exponent < EXACT_FROM)
            continue;
        bf16 scales[N_ROWS];
        for (int row = 0; row < N_ROWS; row++)
            scales[row] = (bf16)(*exponent << 7 | row / 2), zeros[row] = row % 2 * 15;
        matrix_rows rows = {0, 0, N_ROWS, N_COLS, codes, DTYPE_U4, scales, DTYPE_BF16, zeros};
        matrix *m = rig_matrix_in(r, format, 1, N_ROWS, N_COLS);
        r->b->matrix_load(r->b, m, &rows);
        double expected[N_ROWS * N_COLS];
        for (int i = 0; i < N_ROWS * N_COLS; i++)
            expected[i] =
                bf16_to_float(bf16_from_float(matrix_rows_item(format, &rows, i / N_COLS, i % N_COLS)));
        if (*exponent >= EXACT_FROM)
            assert_holds(r, m, 0, expected);
        if (!r->b->is_gpu)
            assert_one_row_is_as_two(r, m);
    }
}

/* The last run of codes is zeros, with a scale far above the others. */
static void e2m1_scales_may_differ_widely_within_a_row(void **state)
{
    enum { N_ROWS = 8, N_RUNS = 20, N_COLS = N_RUNS * E2M1_BLOCK, TOP = 120, EXACT_RUNS = 12 };
    uint8_t codes[N_ROWS * N_COLS / 2], scales[N_ROWS * N_RUNS];
    for (size_t i = 0; i < COUNT_OF(codes); i++)
        codes[i] = i / 16 % N_RUNS == N_RUNS - 1 ? 0 : (uint8_t)(i % 16 * 15);
    for (size_t i = 0; i < COUNT_OF(scales); i++)
        scales[i] = i % N_RUNS == N_RUNS - 1 ? 200 : TOP - i % N_RUNS;
    matrix_rows rows = {0, 0, N_ROWS, N_COLS, codes, DTYPE_E2M1, scales, DTYPE_E8M0};
    rig *r = rig_start(state, NULL);
    matrix *m = rig_matrix_in(r, FORMAT_MXFP4_FOR_FP8, 1, N_ROWS, N_COLS);
    r->b->matrix_load(r->b, m, &rows);
    tensor items = read_back(r, m, 0);
    for (int i = 0; i < N_ROWS * N_COLS; i++) {
        double miss =
            fabs(tensor_at(&items, i) - matrix_rows_item(FORMAT_MXFP4, &rows, i / N_COLS, i % N_COLS));
        assert_true(miss <= (i % N_COLS / E2M1_BLOCK < EXACT_RUNS ? 0 : ldexp(0.25, TOP - 127 - 11)));
    }
}

static void random_codes_follow_the_shared_formula(void **state)
{
    enum { N_COLS = 160 };
    rig *r = rig_start(state, NULL);
    for (const weight_format *f = coded_formats; f < coded_formats + N_CODED_FORMATS; f++) {
        dtype type = f->element;
        matrix *m = rig_matrix_in(r, *f, 2, N_OUT, N_COLS);
        r->b->matrix_randomize(r->b, m, 77, 0.03f);
        double expected[N_OUT * N_COLS];
        for (size_t i = 0; i < COUNT_OF(expected); i++) {
            uint32_t codes = matrix_random_codes(type, 77, dtype_bytes(type, COUNT_OF(expected) + i));
            float code = dtype_read(&codes, type, dtype_is_four_bit(type) ? i % 2 : 0);
            expected[i] = (code - (type == DTYPE_U4 ? 8.0 : 0)) * matrix_random_row_scale(*f, 0.03f);
        }
        assert_holds_rounded(r, m, 1, expected);
    }
}

static void embedding_copies_each_tokens_row(void **state)
{
    enum { VOCAB = 1000, WIDTH = 584, N_ROWS = 67 };
    rig *r = rig_start(state, NULL);
    test_matrix table = test_matrix_random(r, 1, VOCAB, WIDTH, 1);
    int32_t *tokens = rig_shuffled(r, VOCAB);
    tokens[0] = 0;
    tokens[1] = tokens[2] = VOCAB - 1;
    tensor out = tensor_poisoned(r, N_ROWS * WIDTH, DTYPE_BF16);
    embed_op op = {table.device, rig_upload(r, tokens, N_ROWS * sizeof *tokens), out.device, N_ROWS};
    r->b->embed(r->b, &op);
    tensor_download(r, &out);
    for (int row = 0; row < N_ROWS; row++)
        assert_memory_equal((bf16 *)out.host + row * WIDTH, table.host + tokens[row] * WIDTH,
                            WIDTH * sizeof(bf16));
}

static void a_matrix_too_large_for_memory_is_refused(void **state)
{
    rig *r = rig_start(state, NULL);
    matrix huge = {.count = 512, .n_out = 1 << 20, .n_in = 1 << 20};
    assert_false(r->b->matrix_alloc(r->b, &huge));
    rig_finish(r);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_checkpoint_type_loads_rounded_to_bf16),
        cmocka_unit_test(partial_loads_leave_the_rest_zero),
        cmocka_unit_test(random_weights_follow_the_shared_formula),
        cmocka_unit_test(stacked_e4m3_tensors_each_keep_their_own_blocks),
        cmocka_unit_test(stacked_e2m1_tensors_load_exactly),
        cmocka_unit_test(stacked_tensors_of_every_format_keep_each_weight),
        cmocka_unit_test(e2m1_scales_reach_from_tiny_to_huge),
        cmocka_unit_test(u4_weights_are_rounded_to_even_for_one_row_as_for_many),
        cmocka_unit_test(e2m1_scales_may_differ_widely_within_a_row),
        cmocka_unit_test(random_codes_follow_the_shared_formula),
        cmocka_unit_test(embedding_copies_each_tokens_row),
        cmocka_unit_test(a_matrix_too_large_for_memory_is_refused),
    };
    return run_kernel_tests(tests);
}
