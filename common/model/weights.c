#include "model/weights.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/macros.h"
#include "base/vec.h"

enum { NAME_SIZE = 192 };

static const float RANDOM_BOUND = 0.035f; /* a standard deviation of 0.02, as models are initialised */

typedef struct {
    const char *name;
    size_t bytes;
    void *memory;
} scratch;

struct weights {
    backend *backend;
    const safetensors *files;
    char prefix[NAME_SIZE / 2];
    bool failed;
    error failure;
    size_t bytes;
    VEC(void *) objects;
    VEC(void *) buffers;
    VEC(matrix *) matrices;
    VEC(scratch) scratches;
    VEC(matmul_op) products;
};

weights *weights_create(backend *b, const safetensors *files)
{
    weights *w = xcalloc(1, sizeof *w);
    w->backend = b;
    w->files = files;
    return w;
}

void weights_free(weights *w)
{
    if (!w)
        return;
    for (size_t i = 0; i < w->matrices.count; i++)
        w->backend->matrix_release(w->backend, w->matrices.items[i]);
    for (size_t i = 0; i < w->buffers.count; i++)
        w->backend->release(w->backend, w->buffers.items[i]);
    for (size_t i = 0; i < w->objects.count; i++)
        free(w->objects.items[i]);
    vec_free(&w->objects);
    vec_free(&w->buffers);
    vec_free(&w->matrices);
    vec_free(&w->scratches);
    vec_free(&w->products);
    free(w);
}

bool weights_ok(const weights *w, error *err)
{
    if (w->failed)
        *err = w->failure;
    return !w->failed;
}

size_t weights_bytes(const weights *w)
{
    return w->bytes;
}

void weights_enter(weights *w, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(w->prefix, sizeof w->prefix, format, args);
    va_end(args);
}

static bool loading(const weights *w)
{
    return w->backend && !w->failed;
}

static void ran_out_of_memory(weights *w)
{
    w->failed = true;
    error_set(&w->failure, "too little memory: %s ran out after %.1f GB of the model", w->backend->name,
              (double)w->bytes / 1e9);
}

void *weights_object(weights *w, size_t bytes)
{
    void *object = xcalloc(1, bytes);
    vec_push(&w->objects, object);
    return object;
}

static void *device_buffer(weights *w, size_t bytes)
{
    w->bytes += bytes;
    if (!loading(w))
        return NULL;
    void *memory = w->backend->alloc(w->backend, bytes);
    if (memory)
        vec_push(&w->buffers, memory);
    else
        ran_out_of_memory(w);
    return memory;
}

void *weights_scratch(weights *w, const char *name, size_t bytes)
{
    for (size_t i = 0; i < w->scratches.count; i++)
        if (w->scratches.items[i].bytes == bytes && strcmp(w->scratches.items[i].name, name) == 0)
            return w->scratches.items[i].memory;
    void *memory = device_buffer(w, bytes);
    vec_push(&w->scratches, (scratch){name, bytes, memory});
    return memory;
}

const float *weights_constant(weights *w, const float *values, size_t count)
{
    float *memory = device_buffer(w, count * sizeof *values);
    if (memory)
        w->backend->upload(w->backend, memory, values, count * sizeof *values);
    return memory;
}

/* From the tensor's name, so that workers which load different parts of a model agree on the rest. */
static uint64_t random_seed(const weights *w, const char *name)
{
    uint64_t seed = 0;
    for (const char *c = w->prefix; *c; c++)
        seed = random_at(seed, (uint8_t)*c);
    for (const char *c = name; *c; c++)
        seed = random_at(seed, (uint8_t)*c);
    return seed;
}

static bool find(weights *w, const char *name, int n_rows, int n_cols, tensor *out)
{
    char full_name[NAME_SIZE];
    snprintf(full_name, sizeof full_name, "%s%s", w->prefix, name);
    w->failed = w->failed || !safetensors_find(w->files, full_name, n_rows, n_cols, out, &w->failure);
    return loading(w);
}

bool weights_read(weights *w, const char *name, int n_rows, int n_cols, float *out)
{
    size_t count = (size_t)MAX(n_rows, 1) * n_cols;
    tensor found;
    if (w->files && find(w, name, n_rows, n_cols, &found)) {
        for (size_t i = 0; i < count; i++)
            out[i] = dtype_read(found.data, found.type, i);
    } else if (loading(w)) {
        uint64_t seed = random_seed(w, name);
        for (size_t i = 0; i < count; i++)
            out[i] = bf16_to_float(matrix_random_item(seed, i, RANDOM_BOUND));
    }
    return loading(w);
}

static const float *load_floats(weights *w, const char *name, int n_rows, int n_cols, bool all_ones)
{
    size_t count = (size_t)MAX(n_rows, 1) * n_cols;
    float *values = xcalloc(count, sizeof *values);
    if (weights_read(w, name, n_rows, n_cols, values) && all_ones)
        for (size_t i = 0; i < count; i++)
            values[i] = 1;
    const float *memory = weights_constant(w, values, count);
    free(values);
    return memory;
}

const float *weights_norm(weights *w, const char *name, int width)
{
    return load_floats(w, name, 0, width, !w->files);
}

const float *weights_floats(weights *w, const char *name, int n_rows, int n_cols)
{
    return load_floats(w, name, n_rows, n_cols, false);
}

matrix *weights_matrix(weights *w, int count, int n_out, int n_in)
{
    matrix *m = weights_object(w, sizeof *m);
    *m = (matrix){count, ROUND_UP(n_out, WIDTH_ALIGN), ROUND_UP(n_in, WIDTH_ALIGN), .type = DTYPE_BF16};
    w->bytes += (size_t)count * m->n_out * m->n_in * sizeof(bf16);
    if (!loading(w))
        return m;
    if (w->backend->matrix_alloc(w->backend, m))
        vec_push(&w->matrices, m);
    else
        ran_out_of_memory(w);
    return m;
}

void weights_fill(weights *w, matrix *m, int index, int first_row, const char *name, int n_rows, int n_cols)
{
    tensor found;
    if (w->files && find(w, name, n_rows, n_cols, &found))
        w->backend->matrix_load(
            w->backend, m, &(matrix_rows){index, first_row, n_rows, n_cols, found.data, .type = found.type});
    else if (!w->files && loading(w) && index == 0 && first_row == 0)
        w->backend->matrix_randomize(w->backend, m, random_seed(w, name), RANDOM_BOUND);
}

static bool same_shape(const matmul_op *a, const matmul_op *b)
{
    return a->weights->count == b->weights->count && a->weights->n_out == b->weights->n_out &&
           a->weights->n_in == b->weights->n_in && a->f32_out == b->f32_out && a->n_rows == b->n_rows &&
           a->in_stride == b->in_stride && a->out_stride == b->out_stride;
}

void weights_prepare_product(weights *w, const matmul_op *op)
{
    if (!loading(w))
        return;
    for (size_t i = 0; i < w->products.count; i++)
        if (same_shape(&w->products.items[i], op))
            return;
    vec_push(&w->products, *op);
    w->failed = !w->backend->matmul_prepare(w->backend, op, &w->failure);
}
