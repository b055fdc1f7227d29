/* Times DeepSeek V4's own kernels on the first GPU, at V4 Flash's sizes.
 *
 *     bench_window [HEADS]   a table; a rank under --tp has fewer than the 64 heads
 *     bench_window --json    microseconds of sparse decode for the loads that have a speed target
 *
 * Successive calls take different layers of the pool, so that rows come from memory and not from L2. */
#include <stdio.h>

#include "base/alloc.h"
#include "base/macros.h"
#include "tests/bench/gpu_bench.h"

enum { WIDTH = 4096, ALL_HEADS = 64, DIM = 512, N_PAIRS = 32, WINDOW = 128, INDEX_DIM = 128, N_CHOSEN = 512 };
enum { SPARSE = 4, DENSE = 128, PAGE_ROWS = PAGE_TOKENS / SPARSE, STATE_PAGES = 33 };
enum { MAX_ROWS = 2048, MAX_DECODE_ROWS = 256, MAX_CONTEXT = 131072, POOL_PAGES = 1 << 19 };
enum { DECODE_CALLS = 40, PREFILL_CALLS = 3, PROJECT_ITEMS = STREAM_WEIGHTS * N_STREAMS * WIDTH };

/* Each sequence has `n_tokens` rows, the last of its `length`. */
typedef struct {
    int n_sequences, n_tokens, length;
} load;

static const load loads[] = {
    {1, 1, 8192},  {1, 1, MAX_CONTEXT},  {8, 1, 8192},   {8, 1, MAX_CONTEXT}, {32, 1, 8192},
    {64, 1, 8192}, {64, 1, MAX_CONTEXT}, {64, 2, 65536}, {1, MAX_ROWS, 8192}, {1, MAX_ROWS, MAX_CONTEXT},
};

/* FlashMLA's own cases for this model, in which 16,384 compressed rows are chosen from. */
static const load targets[] = {{2, 2, 65536}, {64, 2, 65536}, {128, 2, 65536}};

typedef struct {
    int32_t positions[MAX_ROWS], tables[MAX_ROWS], pages[POOL_PAGES];
} layout;

typedef struct {
    backend *b;
    int n_heads, n_rows, run_rows, n_pages, ratio;
    paged_kv rows, keys;
    layout *places;
    matrix inputs, weights; /* random numbers; read as F32, they have the same range */
    bf16 *out, *streams;
    float *mixes;
    coded_rows coded; /* in the same memory as `out` */
    uint32_t *ranks;
    int32_t *chosen;
} bench;

static paged_kv in_layer(const bench *t, paged_kv kv, int ratio, int call)
{
    kv.ratio = ratio;
    kv.page_bytes = PAGE_ROWS * kv_row_bytes(&kv);
    kv.cache = (char *)kv.cache + (size_t)(call % (POOL_PAGES / t->n_pages)) * t->n_pages * kv.page_bytes;
    kv.positions = t->places->positions;
    kv.tables = t->places->tables;
    kv.pages = t->places->pages;
    return kv;
}

static row_places places_in(const bench *t, const paged_kv *kv)
{
    return (row_places){
        {kv->cache, 1, t->n_pages, kv->page_bytes},  kv->positions, kv->tables, kv->pages, t->n_rows,
        t->n_rows <= MAX_DECODE_ROWS ? t->n_rows : 0};
}

static void choose(void *context, int call)
{
    bench *t = context;
    t->b->select_rows(t->b, &(select_rows_op){.keys = in_layer(t, t->keys, SPARSE, call),
                                              .q = t->inputs.data,
                                              .weights = t->weights.data,
                                              .chosen = t->chosen,
                                              .scratch = t->ranks,
                                              .n_rows = t->n_rows,
                                              .n_heads = ALL_HEADS,
                                              .q_stride = ALL_HEADS * INDEX_DIM,
                                              .weight_stride = ALL_HEADS,
                                              .max_chosen = N_CHOSEN,
                                              .max_keys = MAX_CONTEXT / SPARSE,
                                              .run_rows = t->run_rows});
}

/* Over the rows that `choose` left. */
static void attend(void *context, int call)
{
    bench *t = context;
    paged_kv rows = in_layer(t, t->rows, t->ratio, call);
    int row_bytes = kv_row_bytes(&rows);
    t->b->sparse_attention(
        t->b,
        &(sparse_attention_op){.at = places_in(t, &rows),
                               .recent = {t->rows.cache, row_bytes, WINDOW + MAX_GROUP_ROWS - 1, {row_bytes}},
                               .window = WINDOW,
                               .cached = rows,
                               .chosen = t->ratio == SPARSE ? t->chosen : NULL,
                               .max_chosen = t->ratio == SPARSE ? N_CHOSEN : 0,
                               .q = t->inputs.data,
                               .sinks = t->weights.data,
                               .angles = t->weights.data,
                               .out = t->out,
                               .q_stride = t->n_heads * DIM,
                               .n_heads = t->n_heads,
                               .n_pairs = N_PAIRS,
                               .scale = 1 / sqrtf(DIM),
                               .eps = 1e-6f,
                               .coded = t->coded});
}

/* The worst case, since the last row of every sequence ends a compressed one. */
static void compress(void *context, int call)
{
    bench *t = context;
    paged_kv rows = in_layer(t, t->rows, t->ratio, call);
    int halves = t->ratio == SPARSE ? 2 : 1, slot_bytes = 2 * halves * DIM * (int)sizeof(bf16);
    t->b->compress(
        t->b,
        &(compress_op){
            .at = places_in(t, &rows),
            .inputs = {t->inputs.data, slot_bytes, halves * t->ratio + MAX_GROUP_ROWS - 1, {slot_bytes}},
            .overlaps = halves == 2,
            .bias = t->weights.data,
            .norm = t->weights.data,
            .frequencies = t->weights.data,
            .n_pairs = N_PAIRS,
            .eps = 1e-6f,
            .out = rows});
}

static void join(void *context, int call)
{
    bench *t = context;
    const float *weights = (const float *)t->weights.data + (size_t)call * PROJECT_ITEMS;
    t->b->join_streams(t->b, &(join_streams_op){.in = t->inputs.data,
                                                .streams = t->streams,
                                                .mixes = t->mixes,
                                                .project = weights,
                                                .base = weights,
                                                .scale = weights,
                                                .norm = weights,
                                                .out = t->out,
                                                .n_rows = t->n_rows,
                                                .width = WIDTH,
                                                .n_rounds = 20,
                                                .eps = 1e-6f,
                                                .norm_eps = 1e-6f});
}

typedef struct {
    const char *name;
    gpu_work *work;
    int ratio;
} kernel;

enum { CHOICE, SPARSE_ATTENTION };
static const kernel kernels[] = {
    [CHOICE] = {"select", choose, SPARSE},
    [SPARSE_ATTENTION] = {"sparse", attend, SPARSE},
    {"dense", attend, DENSE},
    {"window", attend, 0},
    {"pool 4", compress, SPARSE},
    {"pool 128", compress, DENSE},
    {"join", join, 0},
};

static void lay_out(bench *t, const load *ld)
{
    layout *host = xcalloc(1, sizeof *host);
    int n_own = STATE_PAGES + CEIL_DIV(ld->length, PAGE_TOKENS);
    uint64_t random = 1;
    t->n_rows = ld->n_sequences * ld->n_tokens;
    t->run_rows = ld->n_tokens;
    t->n_pages = ld->n_sequences * n_own;
    for (int row = 0; row < t->n_rows; row++) {
        host->positions[row] = ld->length - ld->n_tokens + row % ld->n_tokens;
        host->tables[row] = row / ld->n_tokens * n_own + STATE_PAGES;
    }
    for (int page = 0; page < t->n_pages; page++) {
        uint32_t other = random_below(&random, page + 1);
        host->pages[page] = host->pages[other];
        host->pages[other] = page;
    }
    t->b->upload(t->b, t->places, host, sizeof *host);
    free(host);
}

/* Anew for each load, since compressing writes rows from whatever the state's pages hold. */
static void fill_pools(bench *t, bool in_fp8)
{
    t->rows.fp8 = in_fp8 ? fp8_row_of(DIM - 2 * N_PAIRS, WINDOW_FP8_GROUP, 2 * N_PAIRS) : (fp8_row){0};
    t->keys.fp8 = in_fp8 ? fp8_row_of(INDEX_DIM, INDEX_DIM, 0) : (fp8_row){0};
    gpu_fill_rows(t->b, &t->rows, (size_t)POOL_PAGES * PAGE_ROWS * kv_row_bytes(&t->rows));
    gpu_fill_rows(t->b, &t->keys, (size_t)POOL_PAGES * PAGE_ROWS * kv_row_bytes(&t->keys));
}

/* The first `count` kernels. */
static bool time_load(bench *t, const load *ld, bool in_fp8, size_t count, double *us, error *err)
{
    fill_pools(t, in_fp8);
    lay_out(t, ld);
    int n_calls = t->n_rows > MAX_DECODE_ROWS ? PREFILL_CALLS : DECODE_CALLS;
    for (size_t i = 0; i < count; i++) {
        t->ratio = kernels[i].ratio;
        if (!gpu_time_us(t->b, kernels[i].work, t, n_calls, true, &us[i], err))
            return false;
    }
    return true;
}

static bool print_table(bench *t, bool in_fp8, error *err)
{
    printf("%s, %d heads, %s KV, microseconds\nsequences x rows of context", t->b->name, t->n_heads,
           in_fp8 ? "FP8" : "BF16");
    for (size_t i = 0; i < COUNT_OF(kernels); i++)
        printf(" %8s", kernels[i].name);
    puts("  sparse TFLOP/s");
    for (const load *ld = loads; ld < loads + COUNT_OF(loads); ld++) {
        double us[COUNT_OF(kernels)];
        if (!time_load(t, ld, in_fp8, COUNT_OF(kernels), us, err))
            return false;
        printf("%9d x %4d of %7d", ld->n_sequences, ld->n_tokens, ld->length);
        for (size_t i = 0; i < COUNT_OF(kernels); i++)
            printf(" %8.1f", us[i]);
        printf(" %15.0f\n", 4e-6 * t->n_rows * t->n_heads * DIM * (WINDOW + N_CHOSEN) / us[SPARSE_ATTENTION]);
    }
    return true;
}

static bool print_targets(bench *t, error *err)
{
    for (size_t i = 0; i < COUNT_OF(targets); i++) {
        double us[SPARSE_ATTENTION + 1];
        if (!time_load(t, &targets[i], true, COUNT_OF(us), us, err))
            return false;
        printf("%s\"%d\": %.1f", i == 0 ? "{" : ", ", targets[i].n_sequences, us[SPARSE_ATTENTION]);
    }
    puts("}");
    return true;
}

/* It keeps its memory until the process ends. */
static bool bench_open(bench *t, error *err)
{
    backend_limits limits = {.max_rows = MAX_ROWS,
                             .max_decode_rows = MAX_DECODE_ROWS,
                             .max_context = MAX_CONTEXT,
                             .vocab = 64,
                             .width = WIDTH,
                             .n_heads = t->n_heads,
                             .window_dim = DIM,
                             .max_window_keys = WINDOW + MAX_CONTEXT / DENSE};
    backend *b = t->b = backend_open_cuda(0, err);
    if (!b || !b->prepare(b, &limits, err))
        return false;
    t->rows = (paged_kv){b->alloc(b, sizeof(bf16) * POOL_PAGES * PAGE_ROWS * DIM), DIM};
    t->keys = (paged_kv){b->alloc(b, sizeof(bf16) * POOL_PAGES * PAGE_ROWS * INDEX_DIM), INDEX_DIM};
    t->places = b->alloc(b, sizeof *t->places);
    t->out = b->alloc(b, sizeof *t->out * MAX_ROWS * ALL_HEADS * DIM);
    if (b->codes_rows && t->out)
        t->coded = (coded_rows){(e4m3 *)t->out, (float *)(t->out + MAX_ROWS * ALL_HEADS * DIM / 2),
                                t->n_heads * DIM, MAX_ROWS};
    t->streams = b->alloc(b, sizeof *t->streams * MAX_ROWS * N_STREAMS * WIDTH);
    t->mixes = b->alloc(b, sizeof *t->mixes * MAX_ROWS * STREAM_MIXES);
    t->ranks = b->alloc(b, sizeof *t->ranks * MAX_ROWS * MAX_CONTEXT / SPARSE);
    t->chosen = b->alloc(b, sizeof *t->chosen * MAX_ROWS * N_CHOSEN);
    t->inputs = (matrix){1, MAX_ROWS, ALL_HEADS * DIM};
    t->weights = (matrix){1, 2 * DECODE_CALLS, PROJECT_ITEMS};
    if (!t->rows.cache || !t->keys.cache || !t->places || !t->out || !t->streams || !t->mixes || !t->ranks ||
        !t->chosen || !b->matrix_alloc(b, &t->inputs) || !b->matrix_alloc(b, &t->weights))
        return FAIL(err, "the GPU is short of memory");
    b->matrix_randomize(b, &t->inputs, 1, sqrtf(3));
    b->matrix_randomize(b, &t->weights, 2, 0.1f);
    return true;
}

int main(int argc, char **argv)
{
    static bench t;
    bool as_json = argc > 1 && strcmp(argv[1], "--json") == 0;
    t.n_heads = argc > 1 && !as_json ? (int)strtol(argv[1], NULL, 10) : ALL_HEADS;
    error err;
    bool ok = (t.n_heads > 0 && t.n_heads <= ALL_HEADS) || FAIL(&err, "HEADS is from 1 to %d", ALL_HEADS);
    if (ok && bench_open(&t, &err) &&
        (as_json ? print_targets(&t, &err) : print_table(&t, true, &err) && print_table(&t, false, &err)))
        return 0;
    fprintf(stderr, "%s\n", err.message);
    return 1;
}
