#include "tests/kernels/harness.h"

/* A cached row is its own position, many times over. */
enum { ROW_WIDTH = 72, ROW_BYTES = ROW_WIDTH * sizeof(bf16) };

typedef struct {
    int n_keys, max_chosen, n_heads, dim;
    bool in_fp8, keys_are_nan;
    int ratio; /* Compressed keys are only listed. */
} shape;

typedef struct {
    shape shape;
    tensor keys, q, weights, out, chosen, last_chosen;
    select_rows_op op;
} scene;

/* Small integers make every score exact, in FP8 too, and many of them equal. */
static tensor small_integers(rig *r, size_t count)
{
    tensor t = tensor_poisoned(r, count, DTYPE_BF16);
    for (size_t i = 0; i < count; i++)
        tensor_set(&t, i, (float)random_below(&r->random, 3) - 1);
    tensor_upload(r, &t);
    return t;
}

static int tokens_per_key(const shape *sh)
{
    return MAX(sh->ratio, 1);
}

static char *upload_cache(rig *r, const scene *s, const page_tables *t, const paged_kv *keys)
{
    size_t row_bytes = kv_row_bytes(keys);
    tensor pool = tensor_poisoned(r, t->n_pages * row_bytes * PAGE_TOKENS / sizeof(bf16), DTYPE_BF16);
    for (int32_t position = 0; position < s->shape.n_keys; position++) {
        char *row = (char *)pool.host + page_tables_row(t, 0, position * tokens_per_key(&s->shape)) /
                                            tokens_per_key(&s->shape) * row_bytes;
        for (size_t at = 0; at < ROW_BYTES; at += sizeof position)
            memcpy(row + at, &position, sizeof position);
        if (!s->shape.keys_are_nan)
            fp8_row_store(&keys->fp8, row + ROW_BYTES, 0, (bf16 *)s->keys.host + position * s->shape.dim,
                          s->shape.dim);
    }
    tensor_upload(r, &pool);
    return pool.device;
}

static scene run_selection(rig *r, shape sh, const int32_t *positions, int n_rows)
{
    scene s = {.shape = sh,
               .op = {.n_rows = n_rows,
                      .n_heads = sh.n_heads,
                      .q_stride = sh.n_heads * sh.dim + 8,
                      .weight_stride = sh.n_heads + 3,
                      .max_chosen = sh.max_chosen,
                      .max_keys = sh.n_keys}};
    select_rows_op *op = &s.op;
    s.keys = small_integers(r, (size_t)sh.n_keys * sh.dim);
    s.q = small_integers(r, (size_t)n_rows * op->q_stride);
    s.weights = small_integers(r, (size_t)n_rows * op->weight_stride);
    page_tables t = page_tables_shuffled(r, &(int){sh.n_keys * tokens_per_key(&sh)}, 1);
    op->rows = op->keys =
        (paged_kv){.row_width = ROW_WIDTH,
                   .positions = rig_upload(r, positions, n_rows * sizeof *positions),
                   .tables = rig_upload(r, rig_host(r, n_rows, sizeof(int32_t)), n_rows * sizeof(int32_t)),
                   .pages = t.device_pages};
    op->keys.row_width = sh.dim;
    op->keys.fp8 = sh.in_fp8 ? fp8_row_of(sh.dim, sh.dim, 0) : (fp8_row){0};
    op->rows.gap_bytes = kv_row_bytes(&op->keys);
    op->keys.gap_bytes = ROW_BYTES;
    op->keys.ratio = sh.ratio;
    op->keys.page_bytes = PAGE_TOKENS / tokens_per_key(&sh) * kv_row_bytes(&op->keys);
    op->rows.cache = upload_cache(r, &s, &t, &op->keys);
    op->keys.cache = (char *)op->rows.cache + ROW_BYTES;
    s.out = tensor_poisoned(r, (size_t)n_rows * select_pages(op) * PAGE_TOKENS * ROW_WIDTH, DTYPE_BF16);
    s.last_chosen = tensor_poisoned(r, n_rows, DTYPE_F32);
    tensor scratch = tensor_poisoned(r, (size_t)n_rows * op->max_keys, DTYPE_F32);
    s.chosen = tensor_poisoned(r, (size_t)n_rows * op->max_chosen, DTYPE_F32);
    op->q = s.q.device, op->weights = s.weights.device, op->chosen = s.chosen.device;
    op->out = sh.ratio ? NULL : s.out.device, op->last_chosen = s.last_chosen.device,
    op->scratch = scratch.device;
    r->b->select_rows(r->b, op);
    tensor_download(r, &s.out);
    tensor_download(r, &s.chosen);
    tensor_download(r, &s.last_chosen);
    tensor_download(r, &scratch);
    op->out = s.out.host;
    return s;
}

static double plain_score(const scene *s, size_t row, size_t key)
{
    double score = 0;
    for (int head = 0; head < s->shape.n_heads && !s->shape.keys_are_nan; head++) {
        double product = 0;
        for (int i = 0; i < s->shape.dim; i++)
            product += tensor_at(&s->q, row * s->op.q_stride + head * s->shape.dim + i) *
                       tensor_at(&s->keys, key * s->shape.dim + i);
        score += tensor_at(&s->weights, row * s->op.weight_stride + head) * fmax(product, 0);
    }
    return score;
}

/* Returns how many keys were left out although they tie with a chosen one. */
static int check_choice(rig *r, const scene *s, int row, int n_seen)
{
    double *scores = rig_host(r, n_seen + 1, sizeof *scores);
    for (int key = 0; key < n_seen; key++)
        scores[key] = plain_score(s, row, key);
    int n_chosen = 0, n_ties_lost = 0;
    for (int key = 0; key < n_seen; key++) {
        int n_better = 0, n_equal_before = 0;
        for (int other = 0; other < n_seen; other++) {
            n_better += scores[other] > scores[key];
            n_equal_before += scores[other] == scores[key] && other < key;
        }
        if (n_better + n_equal_before >= s->shape.max_chosen) {
            n_ties_lost += n_better < s->shape.max_chosen;
            continue;
        }
        assert_int_equal(((int32_t *)s->chosen.host)[row * s->shape.max_chosen + n_chosen], key);
        const int32_t *copy = (const int32_t *)select_output(&s->op, row, n_chosen++);
        for (size_t i = 0; i < ROW_BYTES / sizeof *copy && !s->shape.ratio; i++)
            assert_int_equal(copy[i], key);
    }
    assert_int_equal(((int32_t *)s->last_chosen.host)[row], n_chosen - 1);
    return n_ties_lost;
}

static void check_selection(void **state, shape sh)
{
    rig *r = rig_start(state, NULL);
    int each = tokens_per_key(&sh), first_choice = (sh.max_chosen + 1) * each - 1;
    const int32_t positions[] = {0,   first_choice - 1,    first_choice, NO_POSITION, 62, 63, 64,
                                 128, sh.n_keys * each - 1};
    scene s = run_selection(r, sh, positions, COUNT_OF(positions));
    int n_ties_lost = 0;
    for (int row = 0; row < (int)COUNT_OF(positions); row++)
        n_ties_lost += check_choice(r, &s, row, (positions[row] + 1) / each);
    assert_true(n_ties_lost > 0);
}

static void the_best_rows_are_copied_and_ties_go_to_the_earlier(void **state)
{
    check_selection(state, (shape){150, 20, 7, 24});
    check_selection(state, (shape){150, 70, 9, 72, true});
    check_selection(state, (shape){300, 20, 16, 128, true});
}

static void compressed_keys_are_chosen_from_their_last_token_on(void **state)
{
    check_selection(state, (shape){150, 20, 7, 128, true, .ratio = 4});
    check_selection(state, (shape){1100, 24, 40, 32, .ratio = 4});
}

static void the_best_rows_are_copied_at_real_sizes(void **state)
{
    rig_needs_gpu(state);
    check_selection(state, (shape){9000, 2048, 64, 128});
    check_selection(state, (shape){33000, 512, 64, 128, true, .ratio = 4});
}

static void keys_of_nan_still_give_a_whole_choice(void **state)
{
    check_selection(state, (shape){150, 20, 7, 128, .keys_are_nan = true});
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_best_rows_are_copied_and_ties_go_to_the_earlier),
                                       cmocka_unit_test(compressed_keys_are_chosen_from_their_last_token_on),
                                       cmocka_unit_test(the_best_rows_are_copied_at_real_sizes),
                                       cmocka_unit_test(keys_of_nan_still_give_a_whole_choice)};
    return run_kernel_tests(tests);
}
