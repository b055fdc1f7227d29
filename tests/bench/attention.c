/* Times attention on the first GPU, against a copy and a matrix product timed in the same run.
 *
 *     bench_attention [SHAPE [KINDS]]   a table, for the shapes whose names contain SHAPE, of some of the
 *                                       kinds of load: decode,agents,prefill
 *     bench_attention --json            microseconds for the loads that have a speed target */
#include <stdio.h>

#include "base/alloc.h"
#include "base/macros.h"
#include "tests/bench/gpu_bench.h"

enum {
    MAX_ROWS = 16384,
    MAX_DECODE_ROWS = 1280,
    MAX_CONTEXT = 163840,
    MAX_LISTED_PAGES = 32768,
    SIDE = 8192,     /* of the product; the random pool is a stack of such matrices */
    POOL_COUNT = 32, /* 4 GiB */
    DECODE_CALLS = 36,
    PREFILL_CALLS = 3,
};

static const size_t POOL_BYTES = sizeof(bf16) * POOL_COUNT * SIDE * SIDE;

typedef struct {
    const char *name;
    int n_heads, n_kv_heads, qk_dim, v_dim, rank, rope_dim;
} shape;

/* Each sequence has `n_tokens` rows, the last of its `length`. The first may be longer. With 0 tokens, both
 * vary as coding agents' do. A prefix that all share comes before that length, and is declared unless
 * `apart`. */
typedef struct {
    int n_sequences, n_tokens, length, first_length, prefix;
    bool apart, writes;
} load;

enum { GQA_128, GQA_64, GQA_256, GQA_FEW, GQA_MANY, MLA_16, MLA_128 };
static const shape shapes[] = {
    [GQA_128] = {"GQA 32/8 x 128", 32, 8, 128, 128, 0, 0},
    [GQA_64] = {"GQA 32/8 x 64", 32, 8, 64, 64, 0, 0},
    [GQA_256] = {"GQA 16/2 x 256", 16, 2, 256, 256, 0, 0},
    [GQA_FEW] = {"GQA 16/8 x 128", 16, 8, 128, 128, 0, 0},
    [GQA_MANY] = {"GQA 64/4 x 128", 64, 4, 128, 128, 0, 0},
    [MLA_16] = {"MLA 16 heads", 16, 16, 192, 128, 512, 64},
    [MLA_128] = {"MLA 128 heads", 128, 128, 192, 128, 512, 64},
};
static const load decode_loads[] = {
    {1, 1, 1100},  {1, 1, 8192},   {1, 1, 9216},   {1, 1, 32768},  {8, 1, 1100},         {8, 1, 32768},
    {16, 1, 1100}, {64, 1, 1024},  {32, 1, 1100},  {64, 1, 1100},  {64, 1, 1100, 32768}, {64, 1, 4096},
    {64, 2, 4096}, {128, 1, 1100}, {128, 1, 8192}, {256, 5, 1024},
};
static const load agent_loads[] = {
    {1, 1, 6000},
    {1, 4, 2000},
    {1, 4, 6000},
    {1, 6, 6000},
    {1, 16, 6000},
    {4, 0, 6000},
    {16, 0, 6000},
    {20, 4, 6000},
    {16, 16, 6000},
    {64, 0, 6000},
    {64, 0, 6000, .prefix = 12288},
    {64, 0, 6000, .prefix = 12288, .apart = true},
    {16, 0, 6000, .prefix = 12288},
    {64, 5, 64, .prefix = 12288},
    {64, 1, 500, .prefix = 4096},
    {64, 1, 500, .prefix = 4096, .apart = true},
    {4, 1, 200, .prefix = 4096},
    {4, 1, 200, .prefix = 4096, .apart = true},
    {2, 1, 200, .prefix = 16384},
    {2, 1, 200, .prefix = 16384, .apart = true},
};
static const load prefill_loads[] = {
    {1, 1024, 1024, 0},  {4, 1024, 1024, 0}, {1, 2048, 2048, 0},  {1, 8192, 8192, 0}, {16, 1024, 1024, 0},
    {1, 2048, 32768, 0}, {1, 64, 8192, 0},   {128, 32, 32, 0},    {1, 64, 32768, 0},  {1, 256, 32768, 0},
    {1, 256, 131072, 0}, {2, 345, 17000, 0}, {1, 8192, 32768, 0},
};

typedef struct {
    const char *key;
    int shape;
    bool decode;
    load load;
} target;

static const target targets[] = {
    {"gqa_prefill", GQA_128, false, {1, 8192, 8192, 0}},
    {"mla_prefill", MLA_16, false, {1, 8192, 8192, 0}},
    {"mla_decode_16x1", MLA_16, true, {64, 1, 4096, 0}},
    {"mla_decode_16x2", MLA_16, true, {64, 2, 4096, 0}},
    {"mla_decode_128x1", MLA_128, true, {64, 1, 4096, 0}},
    {"mla_decode_128x2", MLA_128, true, {64, 2, 4096, 0}},
};

typedef struct {
    double us, gb_s, tflop_s;
} speed;

typedef struct {
    backend *b;
    matrix pool, queries, expand;
    bf16 *out;
    fp8_row fp8;
    double copy_gb_s, product_tflop_s;
} bench;

typedef struct {
    backend *b;
    copy_rows_op copy;
    matmul_op product;
} ceiling_calls;

static void copy_work(void *context, int index)
{
    (void)index;
    const ceiling_calls *calls = context;
    calls->b->copy_rows(calls->b, &calls->copy);
}

static void product_work(void *context, int index)
{
    (void)index;
    const ceiling_calls *calls = context;
    calls->b->matmul(calls->b, &calls->product);
}

static bool time_ceilings(bench *t, error *err)
{
    copy_rows_op copy = {.in = t->pool.data, .out = t->out, .n_rows = MAX_ROWS, .row_bytes = 4 * SIDE};
    matrix weights = {1, SIDE, SIDE, t->pool.data};
    matmul_op product = {.weights = &weights,
                         .in = t->queries.data,
                         .out = t->out,
                         .n_rows = SIDE,
                         .in_stride = SIDE,
                         .out_stride = SIDE};
    ceiling_calls calls = {t->b, copy, product};
    double copy_us, product_us;
    if (!gpu_time_us(t->b, copy_work, &calls, 10, false, &copy_us, err) ||
        !t->b->matmul_prepare(t->b, &product, err) ||
        !gpu_time_us(t->b, product_work, &calls, 4, false, &product_us, err))
        return false;
    t->copy_gb_s = 2e-3 * copy.n_rows * copy.row_bytes / copy_us;
    t->product_tflop_s = 2e-6 * SIDE * SIDE * SIDE / product_us;
    printf("%s: copy %.0f GB/s, product %.0f TFLOP/s\n", t->b->name, t->copy_gb_s, t->product_tflop_s);
    return true;
}

typedef struct {
    backend *b;
    attention_op op;
    void (*run)(backend *b, const attention_op *op);
    size_t layer_bytes;
    bool writes;
} attention_call;

/* Queries, keys and values are all taken from `q`, as are the norms' weights and the angles. */
static kv_write_op write_for(const attention_op *op)
{
    int dim = op->qk_dim;
    bf16 *q = (bf16 *)op->q, *kv = q + (size_t)op->n_rows * op->q_stride;
    const float *numbers = (const float *)kv;
    return (kv_write_op){
        .kv = op->kv,
        .spans = {{q, op->q_stride, op->n_heads, dim, numbers, 0, NOT_CACHED},
                  {kv, op->q_stride, op->n_kv_heads, dim, numbers, 0, 0},
                  {kv, op->q_stride, op->n_kv_heads, dim, NULL, NOT_ROTATED, op->n_kv_heads * dim}},
        .n_spans = 3,
        .n_rows = op->n_rows,
        .angles = numbers,
        .n_pairs = dim / 2,
        .eps = 1e-6f};
}

/* Successive calls read different layers of the pool, so that KV comes from memory and not from L2. */
static void attention_work(void *context, int index)
{
    const attention_call *call = context;
    attention_op op = call->op;
    op.kv.cache = (char *)op.kv.cache + index % (POOL_BYTES / call->layer_bytes) * call->layer_bytes;
    static uint64_t n_passes;
    op.groups.pass = n_passes += index == 0;
    kv_write_op write = write_for(&op);
    op.write = call->writes ? &write : NULL;
    call->run(call->b, &op);
}

/* The lists of one batch, laid out alike on the host and on the device. */
typedef struct {
    int32_t positions[MAX_ROWS], tables[MAX_ROWS], pages[MAX_LISTED_PAGES], starts[MAX_DECODE_ROWS + 1];
    prompt_chunk chunks[MAX_DECODE_ROWS];
    shared_member members[MAX_DECODE_ROWS];
    shared_run runs[MAX_DECODE_ROWS];
    int n_pages, n_rows;
    double n_keys, n_scores;
} layout;

/* Half of the replies have one row, and the mean is 5.6. */
static int draw_rows(uint64_t *random)
{
    return random_below(random, 2) ? 1 : 4 + (int)random_below(random, MAX_GROUP_ROWS - 3);
}

static void scatter_pages(layout *l, int n_listed, uint64_t *random)
{
    int32_t *places = xcalloc(l->n_pages, sizeof *places);
    for (int i = 0; i < l->n_pages; i++) {
        uint32_t other = random_below(random, i + 1);
        places[i] = places[other];
        places[other] = i;
    }
    for (int i = 0; i < n_listed; i++)
        l->pages[i] = places[l->pages[i]];
    free(places);
}

static void lay_out(layout *l, const load *ld)
{
    uint64_t random = 1;
    int n_listed = 0;
    l->n_pages = ld->prefix / PAGE_TOKENS;
    l->n_keys = ld->prefix;
    l->runs[0] = (shared_run){.n_members = ld->n_sequences, .end_key = ld->prefix};
    for (int i = 0; i < ld->n_sequences; i++) {
        int n_tokens = ld->n_tokens ? ld->n_tokens : draw_rows(&random);
        int own = i == 0 && ld->first_length ? ld->first_length : ld->length;
        own = ld->n_tokens ? own : own / 3 + (int)random_below(&random, own * 4 / 3);
        prompt_chunk chunk = l->chunks[i] =
            (prompt_chunk){l->n_rows, n_tokens, ld->prefix + own - n_tokens, n_listed};
        for (int j = 0; j < n_tokens; j++, l->n_rows++) {
            l->positions[l->n_rows] = chunk.first_position + j;
            l->tables[l->n_rows] = chunk.table;
            l->n_scores += chunk.first_position + j + 1;
        }
        l->starts[i + 1] = l->n_rows;
        l->members[i] = (shared_member){.group = i, .n_keys = ld->prefix};
        l->n_keys += own;
        for (int page = 0; page * PAGE_TOKENS < ld->prefix + own; page++)
            l->pages[n_listed++] = page * PAGE_TOKENS < ld->prefix ? page : l->n_pages++;
    }
    scatter_pages(l, n_listed, &random);
}

static decode_groups groups_of(const load *ld, const layout *device)
{
    return (decode_groups){
        .starts = ld->n_tokens ? NULL : device->starts,
        .count = ld->n_sequences,
        .max_rows = ld->n_tokens ? ld->n_tokens : MAX_GROUP_ROWS,
        .shared = ld->prefix && !ld->apart ? (shared_prefixes){device->members, device->runs}
                                           : (shared_prefixes){0},
    };
}

static attention_call make_call(bench *t, const shape *sh, const load *ld, bool decode, const layout *host,
                                const layout *device)
{
    backend *b = t->b;
    bool absorbed = decode && sh->rank;
    int row_width = sh->rank ? sh->rank + sh->rope_dim : 2 * sh->n_kv_heads * sh->qk_dim;
    int qk_dim = absorbed ? sh->rank : sh->qk_dim;
    paged_kv kv = {t->pool.data, row_width, device->positions, device->tables, device->pages, t->fp8};
    return (attention_call){
        .b = b,
        .op = {.kv = kv,
               .q = t->queries.data,
               .out = t->out,
               .n_rows = host->n_rows,
               .q_stride = sh->n_heads * qk_dim,
               .n_heads = sh->n_heads,
               .n_kv_heads = absorbed ? 1 : sh->n_kv_heads,
               .qk_dim = qk_dim,
               .v_dim = absorbed ? sh->rank : sh->v_dim,
               .scale = 1 / sqrtf((float)sh->qk_dim),
               .chunks = device->chunks,
               .host_chunks = host->chunks,
               .n_chunks = ld->n_sequences,
               .groups = groups_of(ld, device),
               .rope_dim = sh->rope_dim,
               .expand = &t->expand,
               .q_rope = t->queries.data,
               .q_rope_stride = sh->n_heads * sh->rope_dim,
               .q_rope_step = sh->rope_dim},
        .run =
            sh->rank ? (decode ? b->mla_decode : b->mla_prefill) : (decode ? b->gqa_decode : b->gqa_prefill),
        .layer_bytes = (size_t)host->n_pages * PAGE_TOKENS * kv_row_bytes(&kv),
        .writes = ld->writes && !sh->rank,
    };
}

/* MLA prefill's time and FLOPs include the expansion of its keys. */
static bool time_load(bench *t, const shape *sh, const load *ld, bool decode, speed *out, error *err)
{
    layout *device = t->b->alloc(t->b, sizeof *device);
    if (!device)
        return FAIL(err, "the GPU is short of memory");
    layout *host = xcalloc(1, sizeof *host);
    lay_out(host, ld);
    t->b->upload(t->b, device, host, sizeof *host);
    attention_call call = make_call(t, sh, ld, decode, host, device);
    double us = 0;
    bool ok = gpu_time_us(t->b, attention_work, &call, decode ? DECODE_CALLS : PREFILL_CALLS, true, &us, err);
    double score_width = call.op.qk_dim + call.op.v_dim + (decode ? sh->rope_dim : 0);
    double expansion = decode ? 0 : host->n_keys * t->expand.n_out * sh->rank;
    *out = (speed){us, 1e-3 * host->n_keys * kv_row_bytes(&call.op.kv) / us,
                   2e-6 * (host->n_scores * sh->n_heads * score_width + expansion) / us};
    t->b->release(t->b, device);
    free(host);
    return ok;
}

static bool print_load(bench *t, const shape *sh, const load *ld, bool decode, error *err)
{
    speed s;
    if (!time_load(t, sh, ld, decode, &s, err))
        return false;
    printf("%-7s %3d x %4d of %5d%s after %5d%s %8.1f us %5.0f GB/s (%3.0f%%) %4.0f TFLOP/s (%2.0f%%)\n",
           decode ? "decode" : "prefill", ld->n_sequences, ld->n_tokens, ld->length,
           ld->first_length ? "+" : " ", ld->prefix, ld->apart ? "*" : " ", s.us, s.gb_s,
           100 * s.gb_s / t->copy_gb_s, s.tflop_s, 100 * s.tflop_s / t->product_tflop_s);
    return true;
}

static bool bench_open(bench *t, const shape *sh, error *err)
{
    *t = (bench){.copy_gb_s = t->copy_gb_s, .product_tflop_s = t->product_tflop_s};
    backend *b = t->b = backend_open_cuda(0, err);
    if (!b)
        return false;
    backend_limits limits = {.max_rows = MAX_ROWS,
                             .max_decode_rows = MAX_DECODE_ROWS,
                             .max_context = MAX_CONTEXT,
                             .vocab = 64,
                             .width = SIDE,
                             .n_heads = sh->n_heads,
                             .n_kv_heads = sh->n_kv_heads,
                             .qk_dim = sh->qk_dim,
                             .v_dim = sh->v_dim,
                             .latent_rank = sh->rank,
                             .rope_dim = sh->rope_dim,
                             .fp8_kv = true};
    if (!b->prepare(b, &limits, err))
        return false;
    t->pool = (matrix){POOL_COUNT, SIDE, SIDE, NULL};
    t->queries = (matrix){POOL_COUNT / 4, SIDE, SIDE, NULL};
    t->expand = (matrix){1, sh->n_heads * (sh->qk_dim - sh->rope_dim + sh->v_dim), MAX_LATENT_RANK, NULL};
    t->out = b->alloc(b, (size_t)POOL_COUNT / 4 * SIDE * SIDE * sizeof(bf16));
    if (!t->out || !b->matrix_alloc(b, &t->pool) || !b->matrix_alloc(b, &t->queries) ||
        !b->matrix_alloc(b, &t->expand))
        return FAIL(err, "the GPU is short of memory");
    b->matrix_randomize(b, &t->pool, 1, sqrtf(3));
    b->matrix_randomize(b, &t->queries, 2, sqrtf(3));
    b->matrix_randomize(b, &t->expand, 3, sqrtf(3.0f / MAX_LATENT_RANK));
    return true;
}

static void use_fp8(bench *t, const shape *sh)
{
    t->fp8 = sh->rank ? fp8_row_for_mla(sh->rank, sh->rope_dim) : fp8_row_for_gqa(sh->n_kv_heads, sh->qk_dim);
    gpu_fill_rows(t->b, &(paged_kv){t->pool.data, t->fp8.n_coded + sh->rope_dim, .fp8 = t->fp8}, POOL_BYTES);
}

static bool print_loads(bench *t, const shape *sh, const char *kinds, error *err)
{
    printf("%s, %s KV: sequences x rows of context (+ a longer first one; 0 rows are ragged; * not shared)\n",
           sh->name, t->fp8.n_coded ? "FP8" : "BF16");
    bool ok = true;
    for (size_t i = 0; ok && strstr(kinds, "decode") && i < COUNT_OF(decode_loads); i++)
        ok = print_load(t, sh, &decode_loads[i], true, err);
    for (size_t i = 0; ok && strstr(kinds, "agents") && i < COUNT_OF(agent_loads); i++) {
        load ld = agent_loads[i];
        ld.writes = true; /* as a model's layers do */
        ok = print_load(t, sh, &ld, true, err);
    }
    for (size_t i = 0; ok && strstr(kinds, "prefill") && i < COUNT_OF(prefill_loads); i++)
        ok = print_load(t, sh, &prefill_loads[i], false, err);
    return ok;
}

static void bench_close(bench *t)
{
    backend *b = t->b;
    if (!b)
        return;
    b->matrix_release(b, &t->pool);
    b->matrix_release(b, &t->queries);
    b->matrix_release(b, &t->expand);
    b->release(b, t->out);
    b->close(b);
}

static bool print_table(const char *wanted, const char *kinds, error *err)
{
    bench t = {0};
    for (const shape *sh = shapes; sh < shapes + COUNT_OF(shapes); sh++) {
        if (!strstr(sh->name, wanted))
            continue;
        bool ok = bench_open(&t, sh, err) && (t.copy_gb_s > 0 || time_ceilings(&t, err)) &&
                  print_loads(&t, sh, kinds, err);
        if (ok)
            use_fp8(&t, sh);
        ok = ok && print_loads(&t, sh, kinds, err);
        bench_close(&t);
        if (!ok)
            return false;
    }
    return t.copy_gb_s > 0 || FAIL(err, "no shape's name contains \"%s\"", wanted);
}

static bool print_targets(error *err)
{
    speed speeds[COUNT_OF(targets)];
    for (size_t i = 0; i < COUNT_OF(targets); i++) {
        const shape *sh = &shapes[targets[i].shape];
        bench t = {0};
        bool ok = bench_open(&t, sh, err) &&
                  time_load(&t, sh, &targets[i].load, targets[i].decode, &speeds[i], err);
        bench_close(&t);
        if (!ok)
            return false;
    }
    for (size_t i = 0; i < COUNT_OF(targets); i++)
        printf("%s\"%s\": %.1f", i == 0 ? "{" : ", ", targets[i].key, speeds[i].us);
    puts("}");
    return true;
}

int main(int argc, char **argv)
{
    const char *argument = argc > 1 ? argv[1] : "", *kinds = argc > 2 ? argv[2] : "decode,agents,prefill";
    error err;
    if (strcmp(argument, "--json") == 0 ? print_targets(&err) : print_table(argument, kinds, &err))
        return 0;
    fprintf(stderr, "%s\n", err.message);
    return 1;
}
