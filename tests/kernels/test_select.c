#include "tests/kernels/paged_rows.h"

enum { N_KEYS = 150, MAX_CHOSEN = 20, N_HEADS = 7, WEIGHT_STRIDE = 8, OFFSET = 48, UNSET = -1 };

/* Small integers make every score exact, in FP8 too, and many of them equal. */
static tensor small_integers(rig *r, size_t count)
{
    tensor t = tensor_poisoned(r, count, DTYPE_BF16);
    for (size_t i = 0; i < count; i++)
        tensor_set(&t, i, (float)random_below(&r->random, 3) - 1);
    tensor_upload(r, &t);
    return t;
}

static double plain_score(const tensor *q, const tensor *weights, const tensor *keys, int width, int row,
                          int key)
{
    double score = 0;
    for (int head = 0; head < N_HEADS; head++) {
        double product = 0;
        for (int i = 0; i < width; i++)
            product += tensor_at(q, (row * N_HEADS + head) * width + i) * tensor_at(keys, key * width + i);
        score += tensor_at(weights, row * WEIGHT_STRIDE + head) * fmax(product, 0);
    }
    return score;
}

/* Returns how many keys were left out although they tie with a chosen one. */
static int check_choice(const int32_t *chosen, const double *scores, int n_seen)
{
    int n_chosen = 0, n_ties_lost = 0;
    for (int key = 0; key < n_seen; key++) {
        int n_better = 0, n_equal_before = 0;
        for (int other = 0; other < n_seen; other++) {
            n_better += scores[other] > scores[key];
            n_equal_before += scores[other] == scores[key] && other < key;
        }
        if (n_better + n_equal_before < MAX_CHOSEN)
            assert_int_equal(chosen[n_chosen++], key);
        else
            n_ties_lost += n_better < MAX_CHOSEN;
    }
    for (; n_chosen < MAX_CHOSEN; n_chosen++)
        assert_int_equal(chosen[n_chosen], UNSET);
    return n_ties_lost;
}

static void check_selection(rig *r, compressed_rows form)
{
    static const int seen[] = {0, 1, MAX_CHOSEN, MAX_CHOSEN + 1, 63, 64, 65, 129, N_KEYS};
    enum { N_ROWS = COUNT_OF(seen) + 1 };
    int32_t positions[N_ROWS], tables[N_ROWS] = {0};
    for (int row = 0; row < N_ROWS; row++)
        positions[row] = row < N_ROWS - 1 ? seen[row] * form.ratio - 1 + row % form.ratio : NO_POSITION;
    page_tables t = page_tables_shuffled(r, (int[]){N_KEYS * form.ratio}, 1);
    size_t page_bytes = OFFSET + PAGE_TOKENS / form.ratio * compressed_row_bytes(&form);
    tensor pool = tensor_poisoned(r, t.n_pages * page_bytes / sizeof(bf16), DTYPE_BF16);
    row_places at = {pool.host, page_bytes, positions, tables, t.pages, N_ROWS};
    tensor keys = small_integers(r, N_KEYS * form.width),
           q = small_integers(r, N_ROWS * N_HEADS * form.width);
    tensor weights = small_integers(r, N_ROWS * WEIGHT_STRIDE);
    for (int key = 0; key < N_KEYS; key++)
        stored_row_set(&form, compressed_row(&at, &form, 0, key), (bf16 *)keys.host + key * form.width);
    tensor_upload(r, &pool);

    tensor chosen = tensor_poisoned(r, N_ROWS * MAX_CHOSEN, DTYPE_F32);
    r->b->select_rows(r->b, &(select_rows_op){row_places_upload(r, at, t.n_pages, pool.device), form,
                                              q.device, weights.device, chosen.device, N_HEADS,
                                              N_HEADS * form.width, WEIGHT_STRIDE, MAX_CHOSEN});
    tensor_download(r, &chosen);
    int n_ties_lost = 0;
    for (int row = 0; row < N_ROWS; row++) {
        double scores[N_KEYS];
        int n_seen = row < N_ROWS - 1 ? seen[row] : 0;
        for (int key = 0; key < n_seen; key++)
            scores[key] = plain_score(&q, &weights, &keys, form.width, row, key);
        n_ties_lost += check_choice((int32_t *)chosen.host + row * MAX_CHOSEN, scores, n_seen);
    }
    assert_true(n_ties_lost > 0);
}

static void the_best_keys_are_chosen_and_ties_go_to_the_earlier(void **state)
{
    rig *r = rig_start(state, NULL);
    rig_needs_operation(r->b->select_rows);
    check_selection(r, (compressed_rows){OFFSET, 1, 24, {0}});
    check_selection(r, (compressed_rows){OFFSET, 4, 128, {0}});
    check_selection(r, (compressed_rows){OFFSET, 4, 128, fp8_row_of(128, 128, 0)});
}

static void keys_of_nan_still_give_a_valid_list(void **state)
{
    enum { WIDTH = 128, PAGE_BYTES = PAGE_TOKENS * WIDTH * sizeof(bf16) };
    rig *r = rig_start(state, NULL);
    rig_needs_operation(r->b->select_rows);
    tensor pool = tensor_poisoned(r, PAGE_TOKENS * WIDTH, DTYPE_BF16), q = small_integers(r, N_HEADS * WIDTH);
    tensor chosen = tensor_poisoned(r, MAX_CHOSEN, DTYPE_F32);
    row_places at = {NULL, PAGE_BYTES, (int32_t[]){PAGE_TOKENS - 1}, (int32_t[]){0}, (int32_t[]){0}, 1};
    r->b->select_rows(r->b, &(select_rows_op){row_places_upload(r, at, 1, pool.device),
                                              {0, 1, WIDTH, {0}},
                                              q.device,
                                              q.device,
                                              chosen.device,
                                              N_HEADS,
                                              0,
                                              0,
                                              MAX_CHOSEN});
    tensor_download(r, &chosen);
    for (int i = 0; i < MAX_CHOSEN; i++)
        assert_int_equal(((int32_t *)chosen.host)[i], i);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_best_keys_are_chosen_and_ties_go_to_the_earlier),
                                       cmocka_unit_test(keys_of_nan_still_give_a_valid_list)};
    return run_kernel_tests(tests);
}
