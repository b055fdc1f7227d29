#include "tests/kernels/harness.h"

enum { ROW_BYTES = 144 }; /* of another kind, before each key */

typedef struct {
    int n_keys, max_chosen, n_heads, dim;
    bool in_fp8, keys_are_nan;
    int ratio, spread; /* Queries are integers up to `spread`, or 1. */
} shape;

typedef struct {
    shape shape;
    tensor keys, q, weights, chosen;
    select_rows_op op;
} scene;

/* Small integers make every score exact, in FP8 too, and many of them equal. */
static tensor small_integers(rig *r, size_t count, int largest)
{
    tensor t = tensor_poisoned(r, count, DTYPE_BF16);
    for (size_t i = 0; i < count; i++)
        tensor_set(&t, i, (float)((int)random_below(&r->random, 2 * largest + 1) - largest));
    tensor_upload(r, &t);
    return t;
}

static int tokens_per_key(const shape *sh)
{
    return MAX(sh->ratio, 1);
}

/* The second sequence has the first one's keys, backwards. */
static size_t key_of(const scene *s, int sequence, int index)
{
    return sequence ? s->shape.n_keys - 1 - index : index;
}

static char *upload_cache(rig *r, const scene *s, const page_tables *t, const paged_kv *keys)
{
    size_t row_bytes = kv_row_bytes(keys);
    int each = tokens_per_key(&s->shape);
    tensor pool = tensor_poisoned(r, t->n_pages * row_bytes * PAGE_TOKENS / sizeof(bf16), DTYPE_BF16);
    for (int sequence = 0; sequence < 2 && !s->shape.keys_are_nan; sequence++)
        for (int i = 0; i < s->shape.n_keys; i++)
            fp8_row_store(&keys->fp8,
                          (char *)pool.host + page_tables_row(t, sequence, i * each) / each * row_bytes +
                              ROW_BYTES,
                          0, (bf16 *)s->keys.host + key_of(s, sequence, i) * s->shape.dim, s->shape.dim);
    tensor_upload(r, &pool);
    return (char *)pool.device + ROW_BYTES;
}

typedef struct {
    int sequence, position;
} token;

static scene make_selection(rig *r, shape sh, const token *tokens, int n_rows)
{
    scene s = {.shape = sh,
               .op = {.n_rows = n_rows,
                      .n_heads = sh.n_heads,
                      .q_stride = sh.n_heads * sh.dim + 8,
                      .weight_stride = sh.n_heads + 3,
                      .max_chosen = sh.max_chosen,
                      .max_keys = ROUND_UP(sh.n_keys, RANK_ALIGN)}};
    select_rows_op *op = &s.op;
    s.keys = small_integers(r, (size_t)sh.n_keys * sh.dim, 1);
    s.q = small_integers(r, (size_t)n_rows * op->q_stride, MAX(sh.spread, 1));
    s.weights = small_integers(r, (size_t)n_rows * op->weight_stride, 1);
    int length = sh.n_keys * tokens_per_key(&sh);
    page_tables t = page_tables_shuffled(r, (int[]){length, length}, 2);
    int32_t *places = rig_host(r, 2 * n_rows, sizeof *places);
    for (int row = 0; row < n_rows; row++)
        places[row] = tokens[row].position, places[n_rows + row] = t.tables[tokens[row].sequence];
    places = rig_upload(r, places, sizeof *places * 2 * n_rows);
    op->keys = (paged_kv){.row_width = sh.dim,
                          .positions = places,
                          .tables = places + n_rows,
                          .pages = t.device_pages,
                          .fp8 = sh.in_fp8 ? fp8_row_of(sh.dim, sh.dim, 0) : (fp8_row){0},
                          .gap_bytes = ROW_BYTES,
                          .ratio = sh.ratio};
    op->keys.page_bytes = PAGE_TOKENS / tokens_per_key(&sh) * kv_row_bytes(&op->keys);
    op->keys.cache = upload_cache(r, &s, &t, &op->keys);
    op->q = s.q.device, op->weights = s.weights.device;
    return s;
}

static tensor run_selection(rig *r, select_rows_op op, int run_rows)
{
    tensor scratch = tensor_poisoned(r, (size_t)op.n_rows * op.max_keys, DTYPE_F32);
    tensor chosen = tensor_poisoned(r, (size_t)op.n_rows * op.max_chosen, DTYPE_F32);
    op.scratch = scratch.device, op.chosen = chosen.device, op.run_rows = run_rows;
    r->b->select_rows(r->b, &op);
    tensor_download(r, &chosen);
    tensor_download(r, &scratch);
    return chosen;
}

static int *integers_of(rig *r, const tensor *t, size_t first, size_t count)
{
    int *items = rig_host(r, count, sizeof *items);
    for (size_t i = 0; i < count; i++)
        items[i] = (int)tensor_at(t, first + i);
    return items;
}

typedef struct {
    int score, key;
} scored_key;

static int best_first(const void *a, const void *b)
{
    const scored_key *x = a, *y = b;
    return x->score != y->score ? y->score - x->score : x->key - y->key;
}

static int earliest_first(const void *a, const void *b)
{
    return ((const scored_key *)a)->key - ((const scored_key *)b)->key;
}

/* Returns whether a key was left out although it ties with a chosen one. */
static bool check_choice(rig *r, const scene *s, const int *keys, size_t row, token t)
{
    const shape *sh = &s->shape;
    int n_seen = (t.position + 1) / tokens_per_key(sh);
    if (n_seen <= sh->max_chosen) {
        assert_untouched(&s->chosen, row * sh->max_chosen, sh->max_chosen);
        return false;
    }
    const int *q = integers_of(r, &s->q, row * s->op.q_stride, s->op.q_stride);
    const int *weights = integers_of(r, &s->weights, row * s->op.weight_stride, sh->n_heads);
    scored_key *all = rig_host(r, n_seen, sizeof *all);
    for (int key = 0; key < n_seen; key++) {
        all[key].key = key;
        const int *channels = keys + key_of(s, t.sequence, key) * sh->dim;
        for (int head = 0; head < sh->n_heads && !sh->keys_are_nan; head++) {
            int product = 0;
            for (int i = 0; i < sh->dim; i++)
                product += q[head * sh->dim + i] * channels[i];
            all[key].score += weights[head] * MAX(product, 0);
        }
    }
    qsort(all, n_seen, sizeof *all, best_first);
    bool lost_a_tie = all[sh->max_chosen].score == all[sh->max_chosen - 1].score;
    qsort(all, sh->max_chosen, sizeof *all, earliest_first);
    for (int i = 0; i < sh->max_chosen; i++)
        assert_int_equal(((int32_t *)s->chosen.host)[row * sh->max_chosen + i], all[i].key);
    return lost_a_tie;
}

static void check_selection(void **state, shape sh)
{
    rig *r = rig_start(state, NULL);
    int each = tokens_per_key(&sh), first_choice = (sh.max_chosen + 1) * each - 1,
        last = sh.n_keys * each - 1;
    const token tokens[] = {{0, 0},
                            {0, first_choice - 1},
                            {0, first_choice},
                            {0, NO_POSITION},
                            {0, 62},
                            {1, 63},
                            {1, 64},
                            {0, 128},
                            {0, last / 2},
                            {0, last},
                            {1, last - 9},
                            {1, last / 3},
                            {1, last - 1}};
    scene s = make_selection(r, sh, tokens, COUNT_OF(tokens));
    s.chosen = run_selection(r, s.op, COUNT_OF(tokens));
    const int *keys = integers_of(r, &s.keys, 0, s.keys.count);
    bool lost_a_tie = false;
    for (size_t row = 0; row < COUNT_OF(tokens); row++)
        lost_a_tie |= check_choice(r, &s, keys, row, tokens[row]);
    assert_true(lost_a_tie || sh.spread);
    tensor one_by_one = run_selection(r, s.op, 1);
    assert_same_bits(&s.chosen, 0, &one_by_one, 0, s.chosen.count);
}

static void the_best_rows_are_listed_and_ties_go_to_the_earlier(void **state)
{
    check_selection(state, (shape){150, 20, 7, 24});
    check_selection(state, (shape){150, 70, 9, 72, true});
    check_selection(state, (shape){300, 20, 16, 128, true});
    check_selection(state, (shape){300, 20, 70, 16, .spread = 100});
}

static void compressed_keys_are_chosen_from_their_last_token_on(void **state)
{
    check_selection(state, (shape){150, 20, 7, 128, true, .ratio = 4});
    check_selection(state, (shape){1100, 24, 40, 32, .ratio = 4});
}

static void the_best_rows_are_listed_at_real_sizes(void **state)
{
    rig_needs_gpu(state);
    check_selection(state, (shape){9000, 2048, 64, 128});
    check_selection(state, (shape){33000, 512, 64, 128, true, .ratio = 4});
    check_selection(state, (shape){40000, 2048, 8, 32, .spread = 200});
    check_selection(state, (shape){40000, 7000, 2, 8}); /* too many ties for shared memory */
}

static void keys_of_nan_still_give_a_whole_choice(void **state)
{
    check_selection(state, (shape){150, 20, 7, 128, .keys_are_nan = true});
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_best_rows_are_listed_and_ties_go_to_the_earlier),
                                       cmocka_unit_test(compressed_keys_are_chosen_from_their_last_token_on),
                                       cmocka_unit_test(the_best_rows_are_listed_at_real_sizes),
                                       cmocka_unit_test(keys_of_nan_still_give_a_whole_choice)};
    return run_kernel_tests(tests);
}
