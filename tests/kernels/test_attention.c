#include "tests/kernels/fp8_twin.h"
#include "tests/kernels/harness.h"

/* Weights, and under MLA keys and values, may be rounded to BF16 on the way. */
#define TOLERANCE 0.012

enum { MAX_SEQUENCES = 16, ROW_GAP = 8, PADDING = -1 };

/* As prefill sees it. `rank` is 0 without MLA. */
typedef struct {
    int n_heads, n_kv_heads, qk_dim, v_dim, rank, rope_dim;
} shape;

static const shape shapes[] = {
    {8, 2, 128, 128, 0, 0},   {9, 3, 64, 64, 0, 0},    {7, 1, 72, 72, 0, 0},    {2, 2, 8, 8, 0, 0},
    {16, 1, 40, 40, 0, 0},    {4, 1, 256, 256, 0, 0},  {2, 2, 136, 136, 0, 0},  {2, 2, 192, 128, 512, 64},
    {1, 1, 256, 256, 72, 64}, {19, 19, 32, 40, 24, 8}, {2, 2, 32, 16, 200, 16}, {35, 35, 72, 40, 512, 64},
};
static const shape narrow_shapes[] = {{4, 2, 16, 16, 0, 0}, {3, 3, 16, 8, 16, 8}};
static const shape full_shapes[] = {
    {32, 8, 128, 128, 0, 0},       /* Qwen3-8B */
    {16, 2, 256, 256, 0, 0},       /* Qwen3.5-35B-A3B */
    {16, 16, 192, 128, 512, 64},   /* DeepSeek-V2-Lite */
    {20, 20, 256, 256, 512, 64},   /* GLM-4.7-Flash */
    {128, 128, 192, 128, 512, 64}, /* DeepSeek-V3 */
};

/* Every test runs once with each type of KV. */
static bool in_fp8;

/* Sequences whose KV is in scattered pages. Every other byte of the cache is part of a NaN. */
typedef struct {
    rig *r;
    shape shape;
    int n_sequences, row_width;
    const int *lengths;
    page_tables tables;
    fp8_row fp8;
    tensor cache, coded; /* In FP8 the device reads `coded`, and `cache` has what that stands for. */
    test_matrix expand;
    float scale;
    bf16 *expanded[MAX_SEQUENCES]; /* the twin's, made when first needed */
} scene;

typedef struct {
    int sequence, position;
} token;

/* Consecutive tokens: a chunk, or a group that is padded to its full size. */
typedef struct {
    int sequence, first_position, n_tokens;
} span;

/* One operation that has run. */
typedef struct {
    attention_op op;
    bool is_decode;
    token *tokens; /* [op.n_rows] */
    tensor out;
} batch;

static void upload_cache(scene *s)
{
    const fp8_row *f = &s->fp8;
    for (int i = 0; i < s->n_sequences && in_fp8; i++)
        for (int position = 0; position < s->lengths[i]; position++) {
            size_t row = page_tables_row(&s->tables, i, position);
            bf16 *channels = (bf16 *)s->cache.host + row * s->row_width;
            char *coded = (char *)s->coded.host + row * f->row_bytes;
            fp8_row_store(f, coded, 0, channels, f->n_coded);
            fp8_row_store(f, coded, f->n_coded, channels + f->n_coded, s->row_width - f->n_coded);
            for (int column = 0; column < f->n_coded; column++)
                channels[column] = bf16_from_float(fp8_channel(f, coded, column));
        }
    tensor_upload(s->r, in_fp8 ? &s->coded : &s->cache);
}

/* In FP8, scales are far from 1 and differ between rows and groups. Queries make up for `kv_size`. */
static float kv_size(void)
{
    return in_fp8 ? 0x1p20f : 1;
}

static void fill_row(scene *s, bf16 *row)
{
    float bound = kv_size();
    for (int column = 0; column < s->row_width; column++) {
        if (s->fp8.group_width && column % s->fp8.group_width == 0)
            bound = kv_size() / (float)(1 << random_below(&s->r->random, 3));
        row[column] = bf16_from_float(rig_uniform(s->r, bound));
    }
}

static scene scene_start(void **state, const shape *sh, const int *lengths, int n_sequences, int max_rows)
{
    backend_limits limits = {.max_rows = max_rows,
                             .max_decode_rows = max_rows,
                             .vocab = 64,
                             .width = 64,
                             .n_heads = sh->n_heads,
                             .n_kv_heads = sh->n_kv_heads,
                             .qk_dim = sh->qk_dim,
                             .v_dim = sh->v_dim,
                             .latent_rank = sh->rank,
                             .rope_dim = sh->rope_dim,
                             .fp8_kv = in_fp8};
    assert_true(n_sequences <= MAX_SEQUENCES);
    for (int i = 0; i < n_sequences; i++)
        limits.max_context = MAX(limits.max_context, lengths[i]);
    rig *r = rig_start(state, &limits);
    scene s = {.r = r,
               .shape = *sh,
               .n_sequences = n_sequences,
               .lengths = lengths,
               .row_width = sh->rank ? sh->rank + sh->rope_dim : 2 * sh->n_kv_heads * sh->qk_dim,
               .tables = page_tables_shuffled(r, lengths, n_sequences),
               .scale = 1 / sqrtf((float)sh->qk_dim)};
    s.cache = tensor_poisoned(r, (size_t)s.tables.n_pages * PAGE_TOKENS * s.row_width, DTYPE_BF16);
    if (in_fp8) {
        s.fp8 =
            sh->rank ? fp8_row_for_mla(sh->rank, sh->rope_dim) : fp8_row_for_gqa(sh->n_kv_heads, sh->qk_dim);
        s.coded =
            tensor_poisoned(r, (size_t)s.tables.n_pages * PAGE_TOKENS * s.fp8.row_bytes / 2, DTYPE_BF16);
    }
    for (int i = 0; i < n_sequences; i++)
        for (int position = 0; position < lengths[i]; position++)
            fill_row(&s, (bf16 *)s.cache.host + page_tables_row(&s.tables, i, position) * s.row_width);
    upload_cache(&s);
    if (sh->rank)
        s.expand = test_matrix_random(r, 1, sh->n_heads * (sh->qk_dim - sh->rope_dim + sh->v_dim), sh->rank,
                                      sqrtf(3.0f / (float)sh->rank));
    return s;
}

static const bf16 *cache_row(const scene *s, int sequence, int position)
{
    return (const bf16 *)s->cache.host + page_tables_row(&s->tables, sequence, position) * s->row_width;
}

/* A token has the same query in every batch. A padding row's is NaN. */
static bf16 query_item(token t, int head, int channel)
{
    if (t.sequence == PADDING)
        return bf16_from_float(NAN);
    uint64_t bits = random_at(random_at(t.sequence, t.position), head * 1024 + channel);
    return bf16_from_float((8 * random_unit(bits) - 4) / kv_size());
}

/* Channels [first, first + width) of every head, `step` apart, in rows `stride` apart. */
static const bf16 *upload_queries(scene *s, const batch *b, int first, int width, int step, int stride)
{
    tensor q = tensor_poisoned(s->r, (size_t)b->op.n_rows * stride, DTYPE_BF16);
    for (int row = 0; row < b->op.n_rows; row++)
        for (int head = 0; head < b->op.n_heads; head++)
            for (int i = 0; i < width; i++)
                ((bf16 *)q.host)[(size_t)row * stride + head * step + i] =
                    query_item(b->tokens[row], head, first + i);
    tensor_upload(s->r, &q);
    return q.device;
}

static void upload_places(scene *s, batch *b)
{
    int n_rows = b->op.n_rows;
    int32_t *positions = rig_host(s->r, n_rows, sizeof(int32_t)),
            *tables = rig_host(s->r, n_rows, sizeof(int32_t));
    for (int row = 0; row < n_rows; row++) {
        token t = b->tokens[row];
        positions[row] = t.position;
        tables[row] = t.sequence == PADDING ? 0 : s->tables.tables[t.sequence];
    }
    b->op.kv = (paged_kv){in_fp8 ? s->coded.device : s->cache.device,
                          s->row_width,
                          rig_upload(s->r, positions, n_rows * sizeof(int32_t)),
                          rig_upload(s->r, tables, n_rows * sizeof(int32_t)),
                          s->tables.device_pages,
                          s->fp8};
}

/* Lays out the spans one after another, in groups of `group_rows` if that is not 0. */
static batch batch_make(scene *s, const span *spans, int n_spans, int group_rows)
{
    const shape *sh = &s->shape;
    bool absorbed = group_rows && sh->rank;
    batch b = {.is_decode = group_rows != 0,
               .op = {.n_heads = sh->n_heads,
                      .n_kv_heads = absorbed ? 1 : sh->n_kv_heads,
                      .qk_dim = absorbed ? sh->rank : sh->qk_dim,
                      .v_dim = absorbed ? sh->rank : sh->v_dim,
                      .scale = s->scale,
                      .group_rows = group_rows,
                      .rope_dim = sh->rope_dim,
                      .expand = s->expand.device}};
    attention_op *op = &b.op;
    for (int i = 0; i < n_spans; i++)
        op->n_rows += group_rows ? group_rows : spans[i].n_tokens;
    token *next = b.tokens = rig_host(s->r, op->n_rows, sizeof(token));
    for (int i = 0; i < n_spans; i++)
        for (int j = 0; j < MAX(group_rows, spans[i].n_tokens); j++)
            *next++ = j < spans[i].n_tokens ? (token){spans[i].sequence, spans[i].first_position + j}
                                            : (token){PADDING, NO_POSITION};
    upload_places(s, &b);
    op->q_stride = op->n_heads * op->qk_dim + ROW_GAP;
    op->q = upload_queries(s, &b, 0, op->qk_dim, op->qk_dim, op->q_stride);
    if (absorbed) {
        op->q_rope_step = sh->qk_dim;
        op->q_rope_stride = op->n_heads * op->q_rope_step + ROW_GAP;
        op->q_rope = upload_queries(s, &b, sh->rank, sh->rope_dim, op->q_rope_step, op->q_rope_stride);
    }
    b.out = tensor_poisoned(s->r, (size_t)op->n_rows * op->n_heads * op->v_dim, DTYPE_BF16);
    op->out = b.out.device;
    return b;
}

static batch prefill_on(backend *device, scene *s, const span *spans, int n_spans)
{
    batch b = batch_make(s, spans, n_spans, 0);
    prompt_chunk *chunks = rig_host(s->r, n_spans, sizeof *chunks);
    for (int i = 0, row = 0; i < n_spans; row += spans[i++].n_tokens)
        chunks[i] = (prompt_chunk){row, spans[i].n_tokens, spans[i].first_position,
                                   s->tables.tables[spans[i].sequence]};
    b.op.host_chunks = chunks;
    b.op.chunks = rig_upload(s->r, chunks, n_spans * sizeof *chunks);
    b.op.n_chunks = n_spans;
    (s->shape.rank ? device->mla_prefill : device->gqa_prefill)(device, &b.op);
    tensor_download(s->r, &b.out);
    return b;
}

static batch decode_on(backend *device, scene *s, const span *spans, int n_spans, int group_rows)
{
    batch b = batch_make(s, spans, n_spans, group_rows);
    (s->shape.rank ? device->mla_decode : device->gqa_decode)(device, &b.op);
    tensor_download(s->r, &b.out);
    return b;
}

static batch prefill(scene *s, const span *spans, int n_spans)
{
    return prefill_on(s->r->b, s, spans, n_spans);
}

static batch decode(scene *s, const span *spans, int n_spans, int group_rows)
{
    return decode_on(s->r->b, s, spans, n_spans, group_rows);
}

/* The last tokens of each sequence. */
static span *tails(scene *s, int most)
{
    span *spans = rig_host(s->r, s->n_sequences, sizeof *spans);
    for (int i = 0; i < s->n_sequences; i++)
        spans[i] = (span){i, MAX(s->lengths[i] - most, 0), MIN(s->lengths[i], most)};
    return spans;
}

/* Cuts `whole` at random into spans of at most `most` tokens, and returns how many. */
static int cut(scene *s, span whole, int most, span *pieces)
{
    int n_pieces = 0;
    for (int done = 0; done < whole.n_tokens; done += pieces[n_pieces++].n_tokens) {
        int wanted = 1 + (int)random_below(&s->r->random, most);
        pieces[n_pieces] =
            (span){whole.sequence, whole.first_position + done, MIN(wanted, whole.n_tokens - done)};
    }
    return n_pieces;
}

static double dot(const bf16 *a, const bf16 *b, int count)
{
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += (double)bf16_to_float(a[i]) * bf16_to_float(b[i]);
    return sum;
}

/* [length, n_heads, nope | v] */
static const bf16 *twin_expanded(scene *s, int sequence)
{
    int width = s->expand.device->n_out, rank = s->shape.rank;
    if (!s->expanded[sequence]) {
        bf16 *next = s->expanded[sequence] =
            rig_host(s->r, (size_t)s->lengths[sequence] * width, sizeof(bf16));
        for (int position = 0; position < s->lengths[sequence]; position++)
            for (int i = 0; i < width; i++)
                *next++ = bf16_from_float(
                    (float)dot(cache_row(s, sequence, position), s->expand.host + (size_t)i * rank, rank));
    }
    return s->expanded[sequence];
}

/* Returns one key's unscaled score, and finds its value. */
static double twin_score(scene *s, const batch *b, const bf16 *q, int head, token key, const bf16 **value)
{
    const shape *sh = &s->shape;
    const bf16 *row = cache_row(s, key.sequence, key.position);
    if (!sh->rank) {
        const bf16 *k = row + head / (sh->n_heads / sh->n_kv_heads) * sh->qk_dim;
        *value = k + sh->n_kv_heads * sh->qk_dim;
        return dot(q, k, sh->qk_dim);
    }
    if (b->is_decode) {
        *value = row;
        return dot(q, row, s->row_width);
    }
    int nope = sh->qk_dim - sh->rope_dim;
    const bf16 *k =
        twin_expanded(s, key.sequence) + ((size_t)key.position * sh->n_heads + head) * (nope + sh->v_dim);
    *value = k + nope;
    return dot(q, k, nope) + dot(q + nope, row + sh->rank, sh->rope_dim);
}

static void assert_head_matches_twin(scene *s, const batch *b, int row, int head)
{
    token t = b->tokens[row];
    bf16 q[MAX_LATENT_RANK + MAX_LATENT_ROPE];
    for (size_t i = 0; i < COUNT_OF(q); i++)
        q[i] = query_item(t, head, (int)i);
    double expected[MAX_LATENT_RANK] = {0}, mass = 0;
    for (int position = 0; position <= t.position; position++) {
        const bf16 *value;
        double weight = exp(s->scale * twin_score(s, b, q, head, (token){t.sequence, position}, &value));
        mass += weight;
        for (int i = 0; i < b->op.v_dim; i++)
            expected[i] += weight * bf16_to_float(value[i]);
    }
    for (int i = 0; i < b->op.v_dim && t.sequence != PADDING; i++)
        expected[i] /= mass;
    assert_close(&b->out, ((size_t)row * b->op.n_heads + head) * b->op.v_dim, expected, b->op.v_dim,
                 TOLERANCE);
}

/* Checks one in `every` of the heads of all rows, drawn at random. */
static void assert_matches_twin(scene *s, const batch *b, int every)
{
    for (int row = 0; row < b->op.n_rows; row++)
        for (int head = 0; head < b->op.n_heads; head++)
            if (random_below(&s->r->random, every) == 0)
                assert_head_matches_twin(s, b, row, head);
}

/* Each token of `part` is in `whole`, with the same bits. Padding rows are zero. */
static void assert_same_rows(const batch *whole, const batch *part)
{
    size_t width = (size_t)part->op.n_heads * part->op.v_dim;
    for (int row = 0; row < part->op.n_rows; row++) {
        token t = part->tokens[row];
        if (t.sequence == PADDING) {
            for (size_t i = 0; i < width; i++)
                assert_true(tensor_at(&part->out, row * width + i) == 0);
            continue;
        }
        int match = 0;
        while (match < whole->op.n_rows && memcmp(&whole->tokens[match], &t, sizeof t) != 0)
            match++;
        assert_true(match < whole->op.n_rows);
        assert_same_bits(&whole->out, match * width, &part->out, row * width, width);
    }
}

static void prefill_matches_the_plain_twin(void **state)
{
    static const int lengths[] = {1, 63, 64, 65, 129};
    static const span chunks[] = {{3, 0, 65}, {0, 0, 1}, {4, 30, 99}, {1, 0, 63}, {2, 63, 1}};
    for (const shape *sh = shapes; sh < shapes + COUNT_OF(shapes); sh++) {
        scene s = scene_start(state, sh, lengths, COUNT_OF(lengths), 256);
        batch b = prefill(&s, chunks, COUNT_OF(chunks));
        assert_matches_twin(&s, &b, 1);
    }
}

static void decode_matches_the_plain_twin(void **state)
{
    static const int lengths[] = {1, 2, 31, 33, 63, 64, 65, 127, 128, 129, 257, 400};
    for (const shape *sh = shapes; sh < shapes + COUNT_OF(shapes); sh++) {
        scene s = scene_start(state, sh, lengths, COUNT_OF(lengths), 64);
        for (int group_rows = 1; group_rows <= 3; group_rows += 2) {
            batch b = decode(&s, tails(&s, group_rows), s.n_sequences, group_rows);
            assert_matches_twin(&s, &b, 1);
        }
    }
}

static void long_contexts_and_sharp_scores_match_the_plain_twin(void **state)
{
    static const int lengths[] = {2047, 2048, 2049, 2305, 8192, 8193, 8707};
    for (const shape *sh = narrow_shapes; sh < narrow_shapes + COUNT_OF(narrow_shapes); sh++) {
        scene s = scene_start(state, sh, lengths, COUNT_OF(lengths), 64);
        for (int i = 0; i < 2; i++, s.scale *= 6) {
            batch prompt = prefill(&s, tails(&s, 2), s.n_sequences),
                  reply = decode(&s, tails(&s, 2), s.n_sequences, 2);
            assert_matches_twin(&s, &prompt, 1);
            assert_matches_twin(&s, &reply, 1);
        }
    }
}

static void empty_batches_write_nothing(void **state)
{
    static const int lengths[] = {1};
    for (const shape *sh = narrow_shapes; sh < narrow_shapes + COUNT_OF(narrow_shapes); sh++) {
        scene s = scene_start(state, sh, lengths, 1, 8);
        batch prompt = prefill(&s, NULL, 0), reply = decode(&s, NULL, 0, 1);
        assert_untouched(&prompt.out, 0, WIDTH_ALIGN);
        assert_untouched(&reply.out, 0, WIDTH_ALIGN);
    }
}

static void prefill_bits_do_not_depend_on_chunks(void **state)
{
    enum { LENGTH = 200 };
    static const int lengths[] = {LENGTH};
    for (const shape *sh = shapes; sh < shapes + COUNT_OF(shapes); sh++) {
        scene s = scene_start(state, sh, lengths, 1, LENGTH);
        s.scale *= 3; /* so that the largest score keeps moving */
        span prompt = {0, 0, LENGTH}, pieces[LENGTH];
        batch whole = prefill(&s, &prompt, 1), together = prefill(&s, pieces, cut(&s, prompt, 70, pieces));
        assert_same_rows(&whole, &together);
        for (int i = 0, n_pieces = cut(&s, prompt, 150, pieces); i < n_pieces; i++) {
            batch alone = prefill_on(s.r->other_threads, &s, &pieces[i], 1);
            assert_same_rows(&whole, &alone);
        }
    }
}

static void hundreds_of_short_chunks_fit_one_batch(void **state)
{
    enum { LENGTH = 330 };
    static const int lengths[] = {LENGTH, 20000};
    for (const shape *sh = narrow_shapes; sh < narrow_shapes + COUNT_OF(narrow_shapes); sh++) {
        scene s = scene_start(state, sh, lengths, COUNT_OF(lengths), LENGTH);
        span prompt = {0, 0, LENGTH}, pieces[LENGTH];
        batch whole = prefill(&s, &prompt, 1), together = prefill(&s, pieces, cut(&s, prompt, 2, pieces));
        assert_same_rows(&whole, &together);
    }
}

/* Decodes the last `n_tokens` of each sequence one at a time, then in every size of group. */
static void assert_decode_ignores_groups(scene *s, int n_tokens)
{
    span *ends = tails(s, n_tokens), *groups = rig_host(s->r, s->n_sequences * (n_tokens + 1), sizeof(span));
    batch singles;
    for (int group_rows = 1; group_rows <= MAX_GROUP_ROWS; group_rows++) {
        int n_groups = 0;
        for (int i = 0; i < s->n_sequences; i++) {
            n_groups += cut(s, ends[i], group_rows, groups + n_groups);
            groups[n_groups++] = (span){0};
        }
        batch b = decode(s, groups, n_groups, group_rows);
        if (group_rows == 1)
            singles = b;
        assert_same_rows(&singles, &b);
    }
    for (int i = 0; i < s->n_sequences; i++) {
        batch alone = decode_on(s->r->other_threads, s, tails(s, 1) + i, 1, 1);
        assert_same_rows(&singles, &alone);
    }
}

static void decode_bits_do_not_depend_on_groups_or_batches(void **state)
{
    static const int lengths[] = {3, 67, 259}, long_lengths[] = {2051, 8195};
    for (const shape *sh = shapes; sh < shapes + COUNT_OF(shapes); sh++) {
        scene s = scene_start(state, sh, lengths, COUNT_OF(lengths), 128);
        assert_decode_ignores_groups(&s, 6);
    }
    for (const shape *sh = narrow_shapes; sh < narrow_shapes + COUNT_OF(narrow_shapes); sh++) {
        scene s = scene_start(state, sh, long_lengths, COUNT_OF(long_lengths), 128);
        assert_decode_ignores_groups(&s, 6);
    }
}

static void a_sequence_of_nan_harms_no_other(void **state)
{
    static const int lengths[] = {150, 140, 70};
    for (const shape *sh = narrow_shapes; sh < narrow_shapes + COUNT_OF(narrow_shapes); sh++) {
        scene s = scene_start(state, sh, lengths, COUNT_OF(lengths), 128);
        batch prompts = prefill(&s, tails(&s, 40) + 1, 2), replies = decode(&s, tails(&s, 2) + 1, 2, 2);
        for (int position = 0; position < lengths[0]; position++)
            tensor_set(&s.cache, page_tables_row(&s.tables, 0, position) * s.row_width, NAN);
        upload_cache(&s);
        batch all_prompts = prefill(&s, tails(&s, 40), 3), all_replies = decode(&s, tails(&s, 2), 3, 2);
        assert_same_rows(&all_prompts, &prompts);
        assert_same_rows(&all_replies, &replies);
        assert_true(isnan(tensor_at(&all_prompts.out, 0)) && isnan(tensor_at(&all_replies.out, 0)));
    }
}

/* From one group, whose splits all run side by side, to so many that scratch memory holds few or none. */
static void decode_bits_hold_at_full_size(void **state)
{
    enum { MAX_GROUPS = 256 };
    static const int lengths[] = {1100, 33000, 4097, 129, 600, 2500, 1025};
    static const int batch_groups[] = {1, 24, MAX_GROUPS};
    rig_needs_gpu(state);
    for (const shape *sh = full_shapes; sh < full_shapes + COUNT_OF(full_shapes); sh++) {
        scene s = scene_start(state, sh, lengths, COUNT_OF(lengths), MAX_GROUPS * MAX_GROUP_ROWS);
        span *ends = tails(&s, MAX_GROUP_ROWS), groups[MAX_GROUPS];
        batch first = decode(&s, ends, s.n_sequences, MAX_GROUP_ROWS);
        assert_matches_twin(&s, &first, sh->n_heads);
        for (int group_rows = 1; group_rows <= MAX_GROUP_ROWS; group_rows += MAX_GROUP_ROWS - 1)
            for (size_t size = 0; size < COUNT_OF(batch_groups); size++) {
                for (int i = 0; i < batch_groups[size]; i++) {
                    groups[i] = ends[(i + 1) % s.n_sequences];
                    groups[i].n_tokens = group_rows;
                }
                batch b = decode(&s, groups, batch_groups[size], group_rows);
                assert_same_rows(&first, &b);
            }
    }
}

/* Under MLA, these prefixes take several rounds of expansion, which end at other keys in each batch. */
static void prefill_bits_hold_at_full_size(void **state)
{
    enum { N_TOKENS = 300 };
    static const int lengths[] = {16500, 2200, 700};
    rig_needs_gpu(state);
    for (const shape *sh = full_shapes; sh < full_shapes + COUNT_OF(full_shapes); sh++) {
        scene s = scene_start(state, sh, lengths, COUNT_OF(lengths), 1024);
        span *ends = tails(&s, N_TOKENS), pieces[N_TOKENS] = {0};
        batch whole = prefill(&s, ends, s.n_sequences);
        if (!sh->rank)
            assert_matches_twin(&s, &whole, 512);
        for (int i = 0; i < s.n_sequences; i++) {
            int n_pieces = cut(&s, ends[i], 100, pieces);
            batch together = prefill(&s, pieces, n_pieces), alone = prefill(&s, pieces + n_pieces / 2, 1);
            assert_same_rows(&whole, &together);
            assert_same_rows(&whole, &alone);
        }
    }
}

static void a_decode_graph_follows_the_positions_of_each_replay(void **state)
{
    static const int lengths[] = {10, 3000};
    rig_needs_gpu(state);
    for (const shape *sh = narrow_shapes; sh < narrow_shapes + COUNT_OF(narrow_shapes); sh++) {
        scene s = scene_start(state, sh, lengths, COUNT_OF(lengths), 8);
        backend *device = s.r->b;
        batch direct = decode(&s, tails(&s, 1) + 1, 1, 1), replayed = batch_make(&s, tails(&s, 1), 1, 1);
        replayed.op.q = direct.op.q;
        replayed.op.q_rope = direct.op.q_rope;
        device->graph_begin(device);
        (sh->rank ? device->mla_decode : device->gqa_decode)(device, &replayed.op);
        error err;
        backend_graph *graph = device->graph_end(device, &err);
        assert_ok(graph, err);
        int32_t position = lengths[1] - 1;
        device->upload(device, (void *)replayed.op.kv.positions, &position, sizeof position);
        device->upload(device, (void *)replayed.op.kv.tables, &s.tables.tables[1], sizeof(int32_t));
        device->graph_launch(device, graph);
        tensor_download(s.r, &replayed.out);
        device->graph_release(device, graph);
        assert_same_bits(&direct.out, 0, &replayed.out, 0, direct.out.count);
    }
}

/* Queries, keys and values as a projection leaves them, for the rows of `b`. */
static kv_write_op random_write(scene *s, const batch *b, tensor *projected)
{
    const shape *sh = &s->shape;
    int dim = sh->qk_dim, q_width = sh->n_heads * dim, kv_width = sh->n_kv_heads * dim;
    int stride = q_width + 2 * kv_width + ROW_GAP, n_pairs = dim == 256 ? 32 : dim / 2;
    *projected = tensor_random_bf16(s->r, (size_t)b->op.n_rows * stride, kv_size());
    bf16 *q = projected->device;
    const float *q_norm = tensor_random_f32(s->r, dim, 4 / kv_size()).device,
                *k_norm = tensor_random_f32(s->r, dim, 2 * kv_size()).device;
    return (kv_write_op){
        .kv = b->op.kv,
        .spans = {{q, stride, sh->n_heads, dim, q_norm, 0, NOT_CACHED},
                  {q + q_width, stride, sh->n_kv_heads, dim, k_norm, 0, 0},
                  {q + q_width + kv_width, stride, sh->n_kv_heads, dim, NULL, NOT_ROTATED, kv_width}},
        .n_spans = 3,
        .n_rows = b->op.n_rows,
        .angles = tensor_random_f32(s->r, (size_t)b->op.n_rows * 2 * n_pairs, 1).device,
        .n_pairs = n_pairs,
        .eps = 1e-6f};
}

static void assert_write_joins_decode(scene *s, const span *groups, int n_groups, int group_rows)
{
    backend *device = s->r->b;
    batch b = batch_make(s, groups, n_groups, group_rows);
    tensor projected, caches[2], outs[2];
    kv_write_op write = random_write(s, &b, &projected);
    b.op.q = projected.device;
    b.op.q_stride = write.spans[0].stride;
    for (int joined = 0; joined < 2; joined++) {
        tensor_upload(s->r, &projected);
        caches[joined] = tensor_clone(s->r, in_fp8 ? &s->coded : &s->cache);
        outs[joined] = tensor_clone(s->r, &b.out);
        b.op.kv.cache = write.kv.cache = caches[joined].device;
        b.op.out = outs[joined].device;
        b.op.write = joined ? &write : NULL;
        if (!joined)
            device->kv_write(device, &write);
        device->gqa_decode(device, &b.op);
        tensor_download(s->r, &caches[joined]);
        tensor_download(s->r, &outs[joined]);
    }
    assert_true(tensor_at(&outs[0], 0) != 0 && isfinite(tensor_at(&outs[0], 0)));
    assert_same_bits(&caches[0], 0, &caches[1], 0, caches[0].count);
    assert_same_bits(&outs[0], 0, &outs[1], 0, outs[0].count);
}

/* From one row to a replay, in which groups read what others of the same batch write. */
static void decode_that_writes_its_kv_has_the_bits_of_two_operations(void **state)
{
    static const int lengths[] = {641, 1, 66, 130}, replayed[] = {1, 5, 20};
    for (const shape *sh = shapes; sh->rank == 0; sh++) {
        scene s = scene_start(state, sh, lengths, COUNT_OF(lengths), 256);
        assert_write_joins_decode(&s, tails(&s, 1), 1, 1);
        for (size_t i = 0; i < COUNT_OF(replayed); i++)
            for (int group_rows = 1; group_rows <= 3; group_rows += 2) {
                span *ends = tails(&s, replayed[i]), groups[64];
                int n_groups = 0;
                for (int j = 0; j < s.n_sequences; j++)
                    n_groups += cut(&s, ends[j], group_rows, groups + n_groups);
                groups[n_groups++] = (span){0};
                assert_write_joins_decode(&s, groups, n_groups, group_rows);
            }
    }
}

/* Runs `plain` again, with gates and with room for codes. */
static void assert_gated_and_coded(scene *s, const batch *plain)
{
    backend *device = s->r->b;
    attention_op op = plain->op;
    int width = op.n_heads * op.v_dim;
    tensor gates = tensor_random_bf16(s->r, (size_t)op.n_rows * op.q_stride, 4),
           out = tensor_poisoned(s->r, plain->out.count, DTYPE_BF16),
           codes = tensor_poisoned(s->r, plain->out.count / 2, DTYPE_BF16),
           scales = tensor_poisoned(s->r, (size_t)op.n_rows * CEIL_DIV(width, E4M3_BLOCK), DTYPE_F32);
    op.gates = gates.device;
    op.out = out.device;
    if (device->is_gpu && op.v_dim % E4M3_BLOCK == 0)
        op.coded = (coded_rows){codes.device, scales.device, width, op.n_rows};
    (plain->is_decode ? device->gqa_decode : device->gqa_prefill)(device, &op);
    tensor_download(s->r, &out);
    tensor_download(s->r, &codes);
    tensor_download(s->r, &scales);
    double *expected = rig_host(s->r, width, sizeof *expected);
    for (size_t row = 0; row < (size_t)op.n_rows; row++) {
        for (int i = 0; i < width; i++)
            expected[i] = tensor_at(&plain->out, row * width + i) /
                          (1 + exp(-tensor_at(&gates, row * op.q_stride + i)));
        assert_close(&out, row * width, expected, width, BF16_TOLERANCE);
    }
    for (size_t first = 0; op.coded.codes && first < out.count; first += E4M3_BLOCK) {
        float largest = 0;
        for (size_t i = first; i < first + E4M3_BLOCK; i++)
            largest = fmaxf(largest, fabsf((float)tensor_at(&out, i)));
        float scale = coded_rows_scale(largest);
        assert_true(tensor_at(&scales, first % width / E4M3_BLOCK * op.n_rows + first / width) == scale);
        for (size_t i = first; i < first + E4M3_BLOCK; i++)
            assert_int_equal(((e4m3 *)codes.host)[i],
                             e4m3_from_float((float)tensor_at(&out, i) * (1 / scale)));
    }
}

static void outputs_are_gated_and_coded(void **state)
{
    static const int lengths[] = {3, 100, 300, 1700};
    for (const shape *sh = shapes; sh->rank == 0; sh++) {
        scene s = scene_start(state, sh, lengths, COUNT_OF(lengths), 128);
        batch prompts = prefill(&s, tails(&s, 37), 3), replies = decode(&s, tails(&s, 2), s.n_sequences, 3);
        assert_gated_and_coded(&s, &prompts);
        assert_gated_and_coded(&s, &replies);
    }
}

static void a_gpu_refuses_a_head_size_by_name(void **state)
{
    rig_needs_gpu(state);
    backend_limits limits = {.max_rows = 8,
                             .max_decode_rows = 8,
                             .max_context = 64,
                             .vocab = 64,
                             .width = 64,
                             .n_heads = 2,
                             .n_kv_heads = 2,
                             .qk_dim = 264,
                             .v_dim = 264};
    error err;
    backend *device = backend_open_cuda(0, &err);
    assert_ok(device, err);
    bool prepared = device->prepare(device, &limits, &err);
    device->close(device);
    assert_false(prepared);
    assert_contains(err.message, "head size of 264");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(prefill_matches_the_plain_twin),
        cmocka_unit_test(decode_matches_the_plain_twin),
        cmocka_unit_test(long_contexts_and_sharp_scores_match_the_plain_twin),
        cmocka_unit_test(empty_batches_write_nothing),
        cmocka_unit_test(prefill_bits_do_not_depend_on_chunks),
        cmocka_unit_test(hundreds_of_short_chunks_fit_one_batch),
        cmocka_unit_test(decode_bits_do_not_depend_on_groups_or_batches),
        cmocka_unit_test(decode_that_writes_its_kv_has_the_bits_of_two_operations),
        cmocka_unit_test(outputs_are_gated_and_coded),
        cmocka_unit_test(a_sequence_of_nan_harms_no_other),
        cmocka_unit_test(decode_bits_hold_at_full_size),
        cmocka_unit_test(prefill_bits_hold_at_full_size),
        cmocka_unit_test(a_decode_graph_follows_the_positions_of_each_replay),
        cmocka_unit_test(a_gpu_refuses_a_head_size_by_name),
    };
    int failed = run_kernel_tests(tests);
    print_message("with FP8 KV\n");
    in_fp8 = true;
    return run_kernel_tests(tests) || failed;
}
