/* Attention within images. An item of work is a block of one head's queries, which walks over its image's
 * keys a tile at a time. Tiles count from the image's first row. */
#include "backend/cpu/vision.h"

enum { QUERY_BATCH = 4 * TILE_ROWS, BLOCK_QUERIES = 8 * QUERY_BATCH };

typedef struct {
    vision_attention table; /* first, so that the two convert */
    backend *backend;
    vision_attention_spec spec;
} cpu_attention;

typedef struct {
    const vision_attention_spec *spec;
    const image_rows *images;
    int first_blocks[MAX_PACKED_IMAGES + 1]; /* for one head */
} attention_job;

typedef struct {
    const char *queries; /* staged */
    int n_queries, head_dim, sum_width;
    size_t stride; /* between the rows of keys, and of values */
    running_softmax softmax[BLOCK_QUERIES];
    float *sums;
} block_state;

/* Panels are written in whole eights of rows, which the image's last tile may not have. */
static panels pack_keys(cpu_worker *w, const block_state *s, const bf16 *keys, int n_keys)
{
    size_t stride = s->stride, dim = s->head_dim;
    if (n_keys % WIDTH_ALIGN) {
        bf16 *copy = worker_scratch(w, SCRATCH_DECODED, KEY_TILE * dim, sizeof *copy);
        for (int i = 0; i < ROUND_UP(n_keys, WIDTH_ALIGN); i++)
            memcpy(copy + i * dim, keys + MIN(i, n_keys - 1) * stride, dim * sizeof *copy);
        keys = copy;
        stride = dim;
    }
    panels packed = {worker_scratch(w, SCRATCH_KEYS, KEY_TILE * dim, sizeof(bf16)), w->kernels->panel_width,
                     s->head_dim};
    panels_write(&packed, 0, ROUND_UP(n_keys, WIDTH_ALIGN), 0, s->head_dim, keys, stride);
    return packed;
}

static void attend_tile(cpu_worker *w, block_state *s, const bf16 *keys, const bf16 *values, int n_keys)
{
    const cpu_kernels *k = w->kernels;
    panels packed_keys = pack_keys(w, s, keys, n_keys);
    bf16 *packed_values = worker_scratch(w, SCRATCH_VALUES, (size_t)KEY_TILE * s->sum_width, sizeof(bf16));
    k->pack_values(packed_values, values, s->stride, n_keys, s->head_dim);

    _Alignas(CACHE_LINE_BYTES) float scores[QUERY_BATCH * KEY_TILE];
    int n_seen[QUERY_BATCH];
    for (int i = 0; i < QUERY_BATCH; i++)
        n_seen[i] = n_keys;
    size_t row_bytes = staged_row_bytes(k, s->head_dim);
    for (int first = 0; first < s->n_queries; first += QUERY_BATCH) {
        int n = MIN(QUERY_BATCH, s->n_queries - first);
        k->multiply(&(panel_product){.rows = s->queries + first * row_bytes,
                                     .panels = packed_keys.data,
                                     .sums = scores,
                                     .n_rows = n,
                                     .n_panels = CEIL_DIV(n_keys, k->panel_width),
                                     .n_in = s->head_dim,
                                     .row_bytes = row_bytes,
                                     .sum_stride = KEY_TILE});
        k->attend(&(tile_update){.scores = scores,
                                 .n_keys = n_seen,
                                 .values = packed_values,
                                 .softmax = s->softmax + first,
                                 .sums = s->sums + (size_t)first * s->sum_width,
                                 .n_queries = n,
                                 .n_panels = s->sum_width / k->panel_width,
                                 .scale = 1 / sqrtf((float)s->head_dim)});
    }
}

static void attend_block(cpu_worker *w, const void *context, int item)
{
    const attention_job *job = context;
    const vision_attention_spec *spec = job->spec;
    int n_blocks = job->first_blocks[job->images->n_images], block = item % n_blocks, image = 0;
    while (job->first_blocks[image + 1] <= block)
        image++;
    int start = job->images->starts[image], end = job->images->starts[image + 1];
    int first = start + (block - job->first_blocks[image]) * BLOCK_QUERIES;
    size_t width = (size_t)spec->n_heads * spec->head_dim,
           column = (size_t)(item / n_blocks) * spec->head_dim;

    block_state s = {.n_queries = MIN(BLOCK_QUERIES, end - first),
                     .head_dim = spec->head_dim,
                     .sum_width = ROUND_UP(spec->head_dim, w->kernels->panel_width),
                     .stride = 3 * width};
    s.queries = stage_rows(w, spec->qkv + first * s.stride + column, NULL, s.stride, s.n_queries, s.head_dim);
    s.sums = worker_scratch(w, SCRATCH_SOFTMAX, (size_t)s.n_queries * s.sum_width, sizeof *s.sums);
    memset(s.sums, 0, (size_t)s.n_queries * s.sum_width * sizeof *s.sums);
    for (int i = 0; i < s.n_queries; i++)
        s.softmax[i].largest = -INFINITY;

    for (int key = start; key < end; key += KEY_TILE) {
        const bf16 *keys = spec->qkv + key * s.stride + width + column;
        attend_tile(w, &s, keys, keys + width, MIN(KEY_TILE, end - key));
    }
    for (int i = 0; i < s.n_queries; i++)
        w->kernels->emit(spec->out + (first + i) * width + column, s.sums + (size_t)i * s.sum_width,
                         1 / s.softmax[i].total, s.head_dim);
}

static bool run(vision_attention *table, const image_rows *images, error *err)
{
    (void)err;
    const cpu_attention *a = (const cpu_attention *)table;
    attention_job job = {.spec = &a->spec, .images = images};
    size_t n_scores = 0;
    for (int i = 0; i < images->n_images; i++) {
        int n_rows = images->starts[i + 1] - images->starts[i];
        job.first_blocks[i + 1] = job.first_blocks[i] + CEIL_DIV(n_rows, BLOCK_QUERIES);
        n_scores += (size_t)n_rows * n_rows;
    }
    int n_blocks = job.first_blocks[images->n_images];
    cpu_run(a->backend, n_blocks * a->spec.n_heads, n_scores / MAX(n_blocks, 1) * a->spec.head_dim / 24,
            attend_block, &job);
    return true;
}

static void close_attention(vision_attention *a)
{
    free(a);
}

vision_attention *cpu_vision_attention_open(backend *b, vision_attention_kind kind,
                                            const vision_attention_spec *spec, error *err)
{
    if (kind == VISION_ATTENTION_CUDNN) {
        error_set(err, "--vision-attention cudnn needs a GPU, and this worker computes on %s", b->name);
        return NULL;
    }
    cpu_attention *a = xmalloc(sizeof *a);
    *a = (cpu_attention){{"native", run, close_attention}, b, *spec};
    return &a->table;
}
