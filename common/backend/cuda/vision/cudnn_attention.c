/* Attention within images, through cuDNN.
 *
 * A plan serves one shape, and cuDNN promises nothing about the bits of different plans. So an image's own
 * size picks its bucket, and a bucket has one plan whose batch never varies: neighbours in the pack that
 * share a bucket fill it, and the rest of it is left empty. */
#include <stdio.h>

#include "backend/cuda/runtime/runtime.h"
#include "backend/cuda/vision/cudnn_plan.h"
#include "backend/cuda/vision/vision.h"
#include "base/alloc.h"
#include "base/macros.h"

enum {
    FIRST_BUCKET_ROWS = 256, /* each later bucket takes images four times as large */
    MAX_BUCKETS = 8,
    BATCH_ROWS = 8192, /* fills a GPU; more would only add empty blocks to small batches */
    MAX_BATCH = BATCH_ROWS / FIRST_BUCKET_ROWS,
    LIST_SIZE = MAX_BATCH + 4, /* keeps each list on 16 bytes */
};

typedef struct {
    int32_t lengths[LIST_SIZE], qkv_offsets[LIST_SIZE], out_offsets[LIST_SIZE];
} batch_lists;

typedef struct {
    vision_attention table; /* first, so that the two convert */
    vision_attention_spec spec;
    cudaStream_t stream;
    cudnn_library library;
    cudnn_handle *handle;
    cudnn_plan *plans[MAX_BUCKETS];

    /* How `arranged` is cut into batches. Every block of the encoder asks for the same. */
    image_rows arranged;
    struct {
        int bucket, first_row;
    } batches[MAX_PACKED_IMAGES];
    int n_batches;
    batch_lists lists[MAX_PACKED_IMAGES], *device_lists;
} cudnn_attention;

static int bucket_rows(int bucket)
{
    return FIRST_BUCKET_ROWS << 2 * bucket;
}

static int bucket_images(int bucket)
{
    return MAX(1, BATCH_ROWS / bucket_rows(bucket));
}

static int bucket_of(int n_rows)
{
    int bucket = 0;
    while (bucket_rows(bucket) < n_rows)
        bucket++;
    return bucket;
}

/* Takes images from `starts` on, and returns how many. */
static int add_batch(cudnn_attention *a, const int32_t *starts, int n_left)
{
    int bucket = bucket_of(starts[1] - starts[0]), width = a->spec.n_heads * a->spec.head_dim, n = 1;
    CHECK(bucket < MAX_BUCKETS && a->plans[bucket]);
    while (n < MIN(n_left, bucket_images(bucket)) && bucket_of(starts[n + 1] - starts[n]) == bucket)
        n++;
    batch_lists *lists = &a->lists[a->n_batches];
    for (int i = 0; i <= MAX_BATCH; i++) {
        lists->lengths[i] = i < n ? starts[i + 1] - starts[i] : 0;
        lists->out_offsets[i] = (starts[MIN(i, n)] - starts[0]) * width;
        lists->qkv_offsets[i] = 3 * lists->out_offsets[i];
    }
    a->batches[a->n_batches].bucket = bucket;
    a->batches[a->n_batches++].first_row = starts[0];
    return n;
}

static void arrange(cudnn_attention *a, const image_rows *images)
{
    if (images->n_images == a->arranged.n_images &&
        memcmp(images->starts, a->arranged.starts, (images->n_images + 1) * sizeof *images->starts) == 0)
        return;
    a->arranged = *images;
    a->n_batches = 0;
    for (int i = 0; i < images->n_images;)
        i += add_batch(a, images->starts + i, images->n_images - i);
    cudaMemcpyAsync(a->device_lists, a->lists, a->n_batches * sizeof *a->lists, cudaMemcpyDefault, a->stream);
}

static bool run(vision_attention *table, const image_rows *images, error *err)
{
    cudnn_attention *a = (cudnn_attention *)table;
    arrange(a, images);
    for (int i = 0; i < a->n_batches; i++) {
        size_t first = (size_t)a->batches[i].first_row * a->spec.n_heads * a->spec.head_dim;
        batch_lists *lists = &a->device_lists[i];
        cudnn_batch batch = {a->spec.qkv + 3 * first, a->spec.out + first, lists->lengths, lists->qkv_offsets,
                             lists->out_offsets};
        if (!cudnn_plan_run(a->plans[a->batches[i].bucket], &batch, err))
            return false;
    }
    return true;
}

static void close_attention(vision_attention *table)
{
    cudnn_attention *a = (cudnn_attention *)table;
    cudaStreamSynchronize(a->stream);
    for (int i = 0; i < MAX_BUCKETS; i++)
        cudnn_plan_free(a->plans[i]);
    if (a->handle)
        a->library.destroy(a->handle);
    cudaFree(a->device_lists);
    free(a);
}

/* cuDNN may choose kernels by the count of processors, which differs within an architecture. */
static void write_name(cudnn_attention *a)
{
    int n_processors = cuda_attribute(cudaDevAttrMultiProcessorCount);
    snprintf(a->table.name, sizeof a->table.name, "%s, %d SMs", a->library.name, n_processors);
}

/* All of them now: compiling one takes long enough to stall every stream of the worker. */
static bool make_plans(cudnn_attention *a, error *err)
{
    const vision_attention_spec *s = &a->spec;
    int last = bucket_of(s->max_image_rows);
    if (last >= MAX_BUCKETS)
        return FAIL(err, "no bucket takes images of %d patches", s->max_image_rows);
    for (int i = 0; i <= last; i++) {
        cudnn_shape shape = {bucket_images(i), bucket_rows(i), s->n_heads, s->head_dim};
        int probe_rows = MIN(bucket_rows(i) / 4 + 4, s->max_image_rows); /* ends in a partial tile */
        a->plans[i] = cudnn_plan_create(&a->library, a->handle, shape, err);
        if (!a->plans[i] || !cuda_probe_vision_attention(&a->table, s, probe_rows, a->stream, err))
            return false;
    }
    return true;
}

static bool start(cudnn_attention *a, error *err)
{
    const cudnn_library *l = &a->library;
    if (!cudnn_library_load(&a->library, err) || !cudnn_ok(l, l->create(&a->handle), "start", err) ||
        !cudnn_ok(l, l->set_stream(a->handle, a->stream), "take a stream", err))
        return false;
    write_name(a);
    a->device_lists = cuda_alloc(sizeof a->lists);
    return a->device_lists ? make_plans(a, err) : FAIL(err, "too little GPU memory is left to start cuDNN");
}

vision_attention *cudnn_attention_open(const vision_attention_spec *spec, cudaStream_t stream, error *err)
{
    cudnn_attention *a = xmalloc(sizeof *a);
    *a = (cudnn_attention){.table = {.run = run, .close = close_attention}, .spec = *spec, .stream = stream};
    if (start(a, err))
        return &a->table;
    close_attention(&a->table);
    return NULL;
}
