/* Times matrix products and experts at real models' sizes. A line is: name, rows, microseconds, and the bytes
 * and FLOPs that the work needs at least. Arguments, if any, are words that a name must have one of.
 *
 * Operations take turns among enough sets of weights that the cache does not hold them. */
#include <stdio.h>

#include "base/alloc.h"
#include "base/macros.h"
#include "tests/bench/gpu_bench.h"

enum { MAX_ROWS = 16384, MAX_WIDTH = 24576, MAX_SETS = 24, SETS_BYTES = 256 << 20, MAX_CHOSEN = 8 };

typedef struct {
    const char *name;
    weight_format format;
    int n_out, n_in;
    bool gated;
} product_case;

static const product_case PRODUCTS[] = {
    {"FP8 12288 x 4096", FORMAT_FP8, 12288, 4096},
    {"FP8 4096 x 12288", FORMAT_FP8, 4096, 12288},
    {"FP8 2048 x 4096", FORMAT_FP8, 2048, 4096},
    {"FP8 gated 24576 x 4096", FORMAT_FP8, 24576, 4096, true},
    {"BF16 4096 x 12288", FORMAT_BF16, 4096, 12288},
    {"BF16 gated 24576 x 4096", FORMAT_BF16, 24576, 4096, true},
    {"BF16 1024 x 3072", FORMAT_BF16, 1024, 3072},
    {"BF16 gated 6144 x 1024", FORMAT_BF16, 6144, 1024, true},
    {"INT4 6144 x 4096", FORMAT_INT4(128, true), 6144, 4096},
    {"INT4 4096 x 12288", FORMAT_INT4(128, true), 4096, 12288},
    {"INT4 gated 24576 x 4096", FORMAT_INT4(128, true), 24576, 4096, true},
    {"NVFP4 gated 24576 x 4096", FORMAT_NVFP4, 24576, 4096, true},
};

typedef struct {
    const char *name;
    weight_format format;
    int n_experts, n_chosen, width, inner;
} experts_case;

static const experts_case EXPERTS[] = {
    {"Qwen3-30B-A3B BF16", FORMAT_BF16, 128, 8, 2048, 768},
    {"Qwen3-30B-A3B FP8", FORMAT_FP8, 128, 8, 2048, 768},
    {"Qwen3.5-35B-A3B FP8", FORMAT_FP8, 256, 8, 2048, 512},
    {"V4-Flash FP8", FORMAT_FP8, 256, 6, 4096, 2048},
    {"V4-Flash FP4", FORMAT_MXFP4_FOR_FP8, 256, 6, 4096, 2048},
    {"gpt-oss-20b MXFP4", FORMAT_MXFP4, 32, 4, 2880, 2880},
    {"gpt-oss-120b MXFP4", FORMAT_MXFP4, 128, 4, 2880, 2880},
    {"Kimi-K2 INT4", FORMAT_INT4(32, false), 384, 8, 7168, 2048},
};

static const int ROW_COUNTS[] = {1, 4, 16, 32, 64, 128, 192, 256, 384, 1024, 2048, 8192, MAX_ROWS};

typedef struct {
    backend *b;
    matrix in, out; /* On a GPU these are plain rows, and a quick source of random ones. */
    matrix sets[MAX_SETS];
    int n_sets;
    matmul_op product;
    moe_experts_op experts;
} bench;

static void need(bool ok, const error *err)
{
    if (!ok) {
        fprintf(stderr, "%s\n", err->message);
        exit(1);
    }
}

static matrix randomized(backend *b, matrix m, float bound)
{
    static uint64_t seed;
    CHECK(b->matrix_alloc(b, &m));
    b->matrix_randomize(b, &m, random_next(&seed), bound);
    return m;
}

static matrix random_weights(backend *b, weight_format format, int count, int n_out, int n_in)
{
    return randomized(b, (matrix){.count = count, .n_out = n_out, .n_in = n_in, .format = format},
                      sqrtf(3.0f / n_in));
}

static double bytes_of(const matrix *m)
{
    return (double)m->n_out * (double)(m->format.block_rows > 1 ? (size_t)m->n_in : matrix_row_bytes(m));
}

static void begin(bench *s, const backend_limits *limits)
{
    error err;
    *s = (bench){.b = backend_open_cuda(0, &err)};
    need(s->b && s->b->prepare(s->b, limits, &err), &err);
    s->in = randomized(s->b, (matrix){.count = 1, .n_out = MAX_ROWS, .n_in = limits->width}, 1);
    s->out = randomized(s->b, (matrix){.count = 1, .n_out = MAX_ROWS, .n_in = 3 * MAX_WIDTH / 2}, 1);
}

static void end(bench *s)
{
    for (int i = 0; i < s->n_sets; i++)
        s->b->matrix_release(s->b, &s->sets[i]);
    s->b->matrix_release(s->b, &s->in);
    s->b->matrix_release(s->b, &s->out);
    s->b->close(s->b);
}

static void report(bench *s, const char *name, gpu_work *work, int n_rows, double bytes, double flops)
{
    error err;
    double us = 0;
    int n_calls = (int)fmax(1, fmin(MAX_SETS, 2000 / fmax(bytes / 3e6, flops / 1e9)));
    need(gpu_time_us(s->b, work, s, n_calls, true, &us, &err), &err);
    printf("%s\t%d\t%.1f\t%.0f\t%.0f\n", name, n_rows, us, bytes, flops);
    fflush(stdout);
}

static backend_limits limits_for(int width)
{
    return (backend_limits){.max_rows = MAX_ROWS,
                            .max_decode_rows = 1,
                            .max_context = PAGE_TOKENS,
                            .vocab = 64,
                            .width = width,
                            .n_heads = 1,
                            .n_kv_heads = 1,
                            .qk_dim = 64,
                            .v_dim = 64};
}

static void multiply(void *context, int turn)
{
    bench *s = context;
    s->product.weights = &s->sets[turn % s->n_sets];
    s->b->matmul(s->b, &s->product);
}

static void time_product(const product_case *c)
{
    bench s;
    error err;
    backend_limits limits = limits_for(c->n_in);
    begin(&s, &limits);
    do
        s.sets[s.n_sets++] = random_weights(s.b, c->format, 1, c->n_out, c->n_in);
    while (s.n_sets < MAX_SETS && s.n_sets * bytes_of(s.sets) < SETS_BYTES);
    bf16 *out = s.out.data;
    s.product = (matmul_op){.weights = s.sets,
                            .in = s.in.data,
                            .out = out,
                            .n_rows = MAX_ROWS,
                            .in_stride = c->n_in,
                            .out_stride = c->n_out,
                            .activated = c->gated ? out + (size_t)MAX_ROWS * MAX_WIDTH : NULL};
    need(s.b->matmul_prepare(s.b, &s.product, &err), &err);
    s.b->matrix_randomize(s.b, &s.in, 0, 1);
    for (size_t i = 0; i < COUNT_OF(ROW_COUNTS) - 1; i++) {
        double n_rows = s.product.n_rows = ROW_COUNTS[i];
        report(&s, c->name, multiply, ROW_COUNTS[i],
               bytes_of(s.sets) + 2 * n_rows * (c->n_in + (c->n_out >> c->gated)),
               2 * n_rows * c->n_out * c->n_in);
    }
    end(&s);
}

/* Each turn has a route of its own, where rows are few enough that the experts of one would fit the cache. */
static void run_experts(void *context, int turn)
{
    bench *s = context;
    moe_experts_op op = s->experts;
    op.ids += (op.n_rows * MAX_SETS <= MAX_ROWS ? turn : 0) * op.n_rows * op.n_chosen;
    s->b->moe_experts(s->b, &op);
}

/* Skewed, the busiest expert has about ten times its share, or more. */
static void draw_routes(const experts_case *c, bool skewed, int32_t *ids)
{
    uint64_t seed = 1;
    for (int pick = 0; pick < MAX_ROWS * c->n_chosen;) {
        float u = random_unit(random_next(&seed));
        ids[pick] = MIN((int)((skewed ? u * u : u) * c->n_experts), c->n_experts - 1);
        bool repeats = false;
        for (int other = pick - pick % c->n_chosen; other < pick; other++)
            repeats |= ids[other] == ids[pick];
        pick += !repeats;
    }
}

static int count_used(const int32_t *ids, int n_picks)
{
    bool used[MAX_EXPERTS] = {0};
    int n_used = 0;
    for (int i = 0; i < n_picks; i++) {
        n_used += !used[ids[i]];
        used[ids[i]] = true;
    }
    return n_used;
}

static void time_experts(const experts_case *c)
{
    static int32_t ids[MAX_ROWS * MAX_CHOSEN];
    bench s;
    backend_limits limits = limits_for(c->width);
    limits.n_experts = c->n_experts, limits.n_chosen_experts = c->n_chosen, limits.expert_width = c->inner;
    begin(&s, &limits);
    s.sets[s.n_sets++] = random_weights(s.b, c->format, c->n_experts, 2 * c->inner, c->width);
    s.sets[s.n_sets++] = random_weights(s.b, c->format, c->n_experts, c->width, c->inner);
    int32_t *device_ids = s.b->alloc(s.b, sizeof ids);
    s.experts = (moe_experts_op){.in = s.in.data,
                                 .gate_up = &s.sets[0],
                                 .down = &s.sets[1],
                                 .ids = device_ids,
                                 .weights = s.in.data,
                                 .out = s.out.data,
                                 .n_chosen = c->n_chosen};
    for (int skewed = 0; skewed < 2; skewed++) {
        char *name = xformat("%s experts%s", c->name, skewed ? ", skewed" : "");
        draw_routes(c, skewed, ids);
        s.b->upload(s.b, device_ids, ids, sizeof ids);
        for (size_t i = 0; i < COUNT_OF(ROW_COUNTS); i++) {
            int n_rows = s.experts.n_rows = ROW_COUNTS[i], n_picks = n_rows * c->n_chosen;
            report(&s, name, run_experts, n_rows,
                   3 * bytes_of(&s.sets[1]) * count_used(ids, n_picks) + 4.0 * n_rows * c->width,
                   6.0 * n_picks * c->width * c->inner);
        }
        free(name);
    }
    s.b->release(s.b, device_ids);
    end(&s);
}

static bool is_wanted(const char *name, char **words)
{
    for (char **word = words; *word; word++)
        if (strstr(name, *word))
            return true;
    return !*words;
}

int main(int argc, char **argv)
{
    (void)argc;
    for (size_t i = 0; i < COUNT_OF(PRODUCTS); i++)
        if (is_wanted(PRODUCTS[i].name, argv + 1))
            time_product(&PRODUCTS[i]);
    for (size_t i = 0; i < COUNT_OF(EXPERTS); i++)
        if (is_wanted(EXPERTS[i].name, argv + 1))
            time_experts(&EXPERTS[i]);
    return 0;
}
