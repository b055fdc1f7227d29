/* Sparse attention, with a window or without, and the writing of its ring. */
#include "tests/kernels/fp8_twin.h"
#include "tests/kernels/passes.h"

enum { WINDOW = 128, N_PAIRS = 32, Q_GAP = 8, ROW_GAP = 16, MAX_WIDTH = MAX_LATENT_RANK + MAX_LATENT_ROPE };

#define EPS 0.1f /* large, so that it shows */

typedef struct {
    int width, n_heads, ratio, max_chosen;
    int first, end; /* positions */
    bool in_fp8;
    int rope_dim; /* more channels, in keys only. With them there is no window. */
} shape;

typedef struct {
    shape sh;
    int row_width;
    sequences s;
    sparse_attention_op op;
    tensor q, sinks, angles;
    double *recent, *compressed; /* the rows as they are stored: [N_INPUTS, width], and one for each */
    int32_t *chosen;             /* host, [N_INPUTS, max_chosen] */
    tensor results[N_WAYS];      /* on the host, [end - first, n_heads, width] */
} scene;

/* Groups differ in size, so that a wrong scale shows. */
static void store_random_row(scene *c, char *row, double *stored)
{
    const fp8_row *f = &c->s.compressed.fp8;
    bf16 channels[MAX_WIDTH] = {0};
    float bound = 1;
    for (int i = 0; i < c->row_width; i++) {
        if (i % WINDOW_FP8_GROUP == 0)
            bound = 1 + rig_uniform(c->s.rig, 0.7f);
        channels[i] = bf16_from_float(rig_uniform(c->s.rig, bound));
    }
    fp8_row_store(f, row, 0, channels, f->n_coded);
    fp8_row_store(f, row, f->n_coded, channels + f->n_coded, c->row_width - f->n_coded);
    for (int i = 0; i < c->row_width; i++)
        stored[i] = row_channel(f, row, i);
}

static int n_compressed_at(const shape *sh, int position)
{
    return sh->ratio ? (position + 1) / sh->ratio : 0;
}

static void make_keys(scene *c)
{
    sequences *s = &c->s;
    int n_compressed = n_compressed_at(&c->sh, c->sh.end - 1), width = c->row_width;
    c->recent = rig_host(s->rig, N_INPUTS * width, sizeof *c->recent);
    c->compressed = rig_host(s->rig, n_compressed * width, sizeof *c->compressed);
    for (int i = 0; i < N_INPUTS; i++)
        store_random_row(c, s->slots + i * s->ring.fresh_bytes, c->recent + i * width);
    for (int i = 0; i < n_compressed; i++) {
        store_random_row(c, sequences_compressed_row(s, 0, i), c->compressed + i * width);
        for (int way = 1; way < N_WAYS; way++)
            memcpy(sequences_compressed_row(s, way, i), sequences_compressed_row(s, 0, i),
                   s->ring.slots.slot_bytes);
    }
    tensor_upload(s->rig, &s->pool);
}

/* The lists of rows that have no choice to make are far outside the pool. */
static void make_choices(scene *c)
{
    const shape *sh = &c->sh;
    c->chosen = rig_host(c->s.rig, N_INPUTS * sh->max_chosen, sizeof *c->chosen);
    memset(c->chosen, 0x0f, sizeof *c->chosen * N_INPUTS * sh->max_chosen);
    for (int position = sh->first; position < sh->end; position++) {
        int32_t *list = c->chosen + position % N_DISTINCT * sh->max_chosen;
        for (int i = 0, n = 0, n_seen = n_compressed_at(sh, position); i < n_seen && n_seen > sh->max_chosen;
             i++)
            if ((int)random_below(&c->s.rig->random, n_seen - i) < sh->max_chosen - n)
                list[n++] = i;
        memcpy(list + N_DISTINCT * sh->max_chosen, list, sizeof *list * sh->max_chosen);
    }
}

static scene scene_start(void **state, shape sh)
{
    backend_limits limits = small_model_limits;
    limits.qk_dim = limits.v_dim = 0;
    limits.max_decode_rows = 16; /* so that scratch memory is short for a prompt */
    limits.n_heads = sh.n_heads;
    limits.window_dim = sh.width;
    limits.max_window_keys = WINDOW + n_compressed_at(&sh, sh.end);
    rig *r = rig_start(state, &limits);
    paged_kv rows = {
        .row_width = sh.width + sh.rope_dim, .ratio = sh.ratio, .gap_bytes = sh.rope_dim ? ROW_GAP : 0};
    if (sh.in_fp8)
        rows.fp8 = sh.rope_dim ? fp8_row_for_mla(sh.width, sh.rope_dim)
                               : fp8_row_of(sh.width - 2 * N_PAIRS, WINDOW_FP8_GROUP, 2 * N_PAIRS);
    assert_true(sh.end - sh.first <= N_DISTINCT);
    scene c = {.sh = sh,
               .row_width = rows.row_width,
               .s = sequences_make(r, sh.first, sh.end, rows, WINDOW, kv_row_bytes(&rows))};
    int q_stride = sh.n_heads * rows.row_width + Q_GAP; /* All the heads' rotary channels come last. */
    c.q = tensor_random_bf16(r, (size_t)N_INPUTS * q_stride, 2);
    c.sinks = tensor_random_f32(r, sh.n_heads, 6);
    c.angles = tensor_random_f32(r, N_INPUTS * 2 * N_PAIRS, 1);
    c.op = (sparse_attention_op){.max_chosen = sh.max_chosen,
                                 .q_stride = q_stride,
                                 .n_heads = sh.n_heads,
                                 .scale = 1 / sqrtf((float)sh.width),
                                 .window = sh.rope_dim ? 0 : WINDOW,
                                 .sinks = c.sinks.device,
                                 .n_pairs = sh.rope_dim ? 0 : N_PAIRS,
                                 .eps = EPS,
                                 .rope_dim = sh.rope_dim,
                                 .q_rope_stride = q_stride,
                                 .q_rope_step = sh.rope_dim};
    for (int way = 0; way < N_WAYS; way++)
        c.results[way] = tensor_poisoned(r, (size_t)(sh.end - sh.first) * sh.n_heads * sh.width, DTYPE_BF16);
    make_keys(&c);
    make_choices(&c);
    return c;
}

static void attend(void *context, const pass *p)
{
    scene *c = context;
    rig *r = c->s.rig;
    size_t row_items = (size_t)c->sh.n_heads * c->sh.width;
    tensor out = tensor_poisoned(r, p->at.n_rows * row_items, DTYPE_BF16);
    sparse_attention_op op = c->op;
    op.at = p->at, op.recent = p->ring, op.cached = p->compressed, op.out = out.device;
    op.q = pass_inputs(&c->s, p, c->q.host, op.q_stride * sizeof(bf16));
    op.q_rope = op.q + row_items;
    op.angles = pass_inputs(&c->s, p, c->angles.host, 2 * N_PAIRS * sizeof(float));
    if (op.max_chosen)
        op.chosen = pass_inputs(&c->s, p, c->chosen, op.max_chosen * sizeof *op.chosen);
    r->b->sparse_attention(r->b, &op);
    tensor_download(r, &out);
    if (op.window && p->at.n_rows >= MAX_GROUP_ROWS && rig_leaves_codes(r, (int)row_items)) {
        op.q = pass_inputs(&c->s, p, c->q.host, op.q_stride * sizeof(bf16));
        op.coded = rig_coded_rows(r, p->at.n_rows, (int)row_items);
        r->b->sparse_attention(r->b, &op);
        assert_codes_of(r, op.coded, &out);
    }
    for (int i = 0; i < p->at.n_rows; i++) {
        const pass_row *row = &p->rows[i];
        if (row->position == NO_POSITION)
            assert_memory_equal((bf16 *)out.host + i * row_items, rig_host(r, row_items, sizeof(bf16)),
                                row_items * sizeof(bf16));
        else if (!row->is_wrong)
            memcpy((bf16 *)c->results[row->way].host + (row->position - c->sh.first) * row_items,
                   (bf16 *)out.host + i * row_items, row_items * sizeof(bf16));
    }
}

/* Returns the key's weight. */
static double add_key(const scene *c, const double *q, const double *key, double *sums)
{
    double score = 0;
    for (int i = 0; i < c->row_width; i++)
        score += q[i] * key[i];
    double weight = exp(score * c->op.scale);
    for (int i = 0; i < c->sh.width; i++)
        sums[i] += weight * key[i];
    return weight;
}

static void rotate(const scene *c, int entry, double direction, double *head)
{
    for (int i = 0; i < c->op.n_pairs; i++) {
        double *pair = head + c->sh.width - 2 * N_PAIRS + 2 * i, x = pair[0], y = pair[1];
        double cosine = tensor_at(&c->angles, entry * 2 * N_PAIRS + i);
        double sine = direction * tensor_at(&c->angles, (entry * 2 + 1) * N_PAIRS + i);
        pair[0] = x * cosine - y * sine;
        pair[1] = y * cosine + x * sine;
    }
}

static void read_query(const scene *c, int entry, int head, double *q)
{
    const shape *sh = &c->sh;
    size_t first = (size_t)entry * c->op.q_stride;
    double squares = 0;
    for (int i = 0; i < sh->width; i++) {
        q[i] = tensor_at(&c->q, first + head * sh->width + i);
        squares += q[i] * q[i];
    }
    for (int i = 0; i < sh->rope_dim; i++)
        q[sh->width + i] = tensor_at(&c->q, first + sh->n_heads * sh->width + head * sh->rope_dim + i);
    for (int i = 0; i < sh->width && c->op.window; i++)
        q[i] /= sqrt(squares / sh->width + EPS);
    rotate(c, entry, 1, q);
}

static void check_head(const scene *c, int position, int head)
{
    const shape *sh = &c->sh;
    int width = sh->width, entry = position % N_DISTINCT, n_seen = n_compressed_at(sh, position);
    bool has_list = sh->max_chosen && n_seen > sh->max_chosen;
    double q[MAX_WIDTH] = {0}, out[MAX_LATENT_RANK] = {0},
           mass = c->op.window ? exp(tensor_at(&c->sinks, head)) : 0;
    read_query(c, entry, head, q);
    for (int token = MAX(0, position + 1 - c->op.window); token <= position; token++)
        mass += add_key(c, q, c->recent + token % N_DISTINCT * width, out);
    for (int i = 0; i < (has_list ? sh->max_chosen : n_seen); i++)
        mass += add_key(
            c, q, c->compressed + (has_list ? c->chosen[entry * sh->max_chosen + i] : i) * c->row_width, out);
    for (int i = 0; i < width; i++)
        out[i] /= mass;
    rotate(c, entry, -1, out);
    size_t first = ((size_t)(position - sh->first) * sh->n_heads + head) * width;
    assert_close(&c->results[WHOLE], first, out, width, 4 * BF16_TOLERANCE);
    assert_close(&c->results[ALONE], first, out, width, 4 * BF16_TOLERANCE);
}

static void check_attention(void **state, shape sh)
{
    scene c = scene_start(state, sh);
    sequences_play(&c.s, attend, &c);
    int step = 1 + sh.n_heads / 24; /* The twin is slow. */
    for (int position = sh.first; position < sh.end; position++)
        for (int head = position % step; head < sh.n_heads; head += step)
            check_head(&c, position, head);
    assert_same_bits(&c.results[WHOLE], 0, &c.results[CHUNKED], 0, c.results[WHOLE].count);
    assert_same_bits(&c.results[ALONE], 0, &c.results[DRAFTED], 0, c.results[ALONE].count);
}

static void a_window_holds_exactly_its_tokens_as_the_ring_fills_and_wraps(void **state)
{
    check_attention(state, (shape){64, 2, 0, 0, 0, 150});
    check_attention(state, (shape){512, 3, 0, 0, 390, 402, true});
}

static void all_compressed_rows_are_seen_from_their_last_token_on(void **state)
{
    check_attention(state, (shape){512, 2, 128, 0, 250, 262});
    check_attention(state, (shape){192, 3, 4, 0, 1020, 1032, true});
}

static void only_chosen_rows_are_seen(void **state)
{
    check_attention(state, (shape){128, 2, 4, 3, 0, 22, true});
    check_attention(state, (shape){128, 20, 4, 150, 700, 710});
    check_attention(state, (shape){512, 17, 4, 40, 300, 306, true});
}

static void latent_rows_are_read_where_they_lie(void **state)
{
    for (int in_fp8 = 0; in_fp8 < 2; in_fp8++) {
        check_attention(state, (shape){24, 3, 1, 5, 0, 12, in_fp8, .rope_dim = 8});
        check_attention(state, (shape){200, 9, 1, 70, 66, 76, in_fp8, .rope_dim = 16});
        check_attention(state, (shape){512, 17, 1, 140, 300, 304, in_fp8, .rope_dim = 64});
    }
}

static void rows_are_attended_to_at_real_sizes(void **state)
{
    rig_needs_gpu(state);
    for (int in_fp8 = 0; in_fp8 < 2; in_fp8++) {
        check_attention(state, (shape){512, 64, 4, 512, 2030, 2070, in_fp8});
        check_attention(state, (shape){512, 64, 128, 0, 0, 140, in_fp8});
        check_attention(state, (shape){512, 16, 4, 0, 9000, 9010, in_fp8});
        check_attention(state, (shape){512, 20, 4, 0, 24000, 24010, in_fp8});
    }
}

static void latent_rows_are_attended_to_at_real_sizes(void **state)
{
    rig_needs_gpu(state);
    for (int in_fp8 = 0; in_fp8 < 2; in_fp8++) {
        check_attention(state, (shape){512, 128, 1, 2048, 2040, 2056, in_fp8, .rope_dim = 64});
        check_attention(state, (shape){512, 128, 1, 100, 0, 200, in_fp8, .rope_dim = 64});
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_window_holds_exactly_its_tokens_as_the_ring_fills_and_wraps),
        cmocka_unit_test(all_compressed_rows_are_seen_from_their_last_token_on),
        cmocka_unit_test(only_chosen_rows_are_seen),
        cmocka_unit_test(latent_rows_are_read_where_they_lie),
        cmocka_unit_test(rows_are_attended_to_at_real_sizes),
        cmocka_unit_test(latent_rows_are_attended_to_at_real_sizes),
    };
    return run_kernel_tests(tests);
}
