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
    dtype random_type;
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

weights *weights_create(backend *b, const safetensors *files, dtype random_type)
{
    weights *w = xcalloc(1, sizeof *w);
    w->backend = b;
    w->files = files;
    w->random_type = random_type;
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

const void *weights_constant(weights *w, const void *values, size_t bytes)
{
    void *memory = device_buffer(w, bytes);
    if (memory)
        w->backend->upload(w->backend, memory, values, bytes);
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

static bool find(weights *w, const char *name, int n_rows, int n_cols, matrix_rows *out)
{
    char full_name[NAME_SIZE];
    tensor t = {0};
    snprintf(full_name, sizeof full_name, "%s%s", w->prefix, name);
    w->failed = w->failed || !safetensors_find(w->files, full_name, n_rows, n_cols, &t, &w->failure);
    *out = (matrix_rows){0, 0, MAX(n_rows, 1), n_cols, t.data, t.type, t.scales, t.scale_type};
    return loading(w);
}

static void widen_rows(const matrix_rows *rows, int first_row, int n_rows, float *out)
{
    for (int row = first_row; row < first_row + n_rows; row++)
        for (int column = 0; column < rows->n_cols; column++)
            *out++ = matrix_rows_item(rows, row, column);
}

bool weights_read(weights *w, const char *name, int n_rows, int n_cols, float *out)
{
    size_t count = (size_t)MAX(n_rows, 1) * n_cols;
    matrix_rows found;
    if (w->files && find(w, name, n_rows, n_cols, &found)) {
        widen_rows(&found, 0, found.n_rows, out);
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
    const float *memory = weights_constant(w, values, count * sizeof *values);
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

dtype weights_type(const weights *w, const char *name)
{
    char full_name[NAME_SIZE];
    dtype type;
    if (!w->files)
        return w->random_type;
    snprintf(full_name, sizeof full_name, "%s%s", w->prefix, name);
    return safetensors_type(w->files, full_name, &type) && matrix_type_is_coded(type) ? type : DTYPE_BF16;
}

static bool check_matrix_type(const backend *b, const matrix *m, error *err)
{
    if (m->type == DTYPE_E2M1 && m->n_in % E2M1_BLOCK)
        return FAIL(err, "FP4 weights need a multiple of %d columns, not %d", E2M1_BLOCK, m->n_in);
    return m->type == DTYPE_BF16 || (m->type == DTYPE_E4M3 ? b->has_e4m3_matrices : b->has_e2m1_matrices) ||
           FAIL(err, "%s has no kernels for %s weights: use --device cpu or a BF16 checkpoint", b->name,
                m->type == DTYPE_E4M3 ? "FP8" : "FP4");
}

matrix *weights_matrix_in(weights *w, dtype type, int count, int n_out, int n_in)
{
    matrix *m = weights_object(w, sizeof *m);
    *m = (matrix){count, ROUND_UP(n_out, WIDTH_ALIGN), ROUND_UP(n_in, WIDTH_ALIGN), .type = type};
    w->bytes += (size_t)count * m->n_out * matrix_row_bytes(m);
    if (loading(w))
        w->failed = !check_matrix_type(w->backend, m, &w->failure);
    if (!loading(w))
        return m;
    if (w->backend->matrix_alloc(w->backend, m))
        vec_push(&w->matrices, m);
    else
        ran_out_of_memory(w);
    return m;
}

/* A few rows at a time, since a whole vocabulary in F32 would be gigabytes. */
static void load_widened(backend *b, matrix *m, const matrix_rows *rows)
{
    enum { BAND_ROWS = 256 };
    float *wide = xcalloc((size_t)BAND_ROWS * rows->n_cols, sizeof *wide);
    for (int first = 0; first < rows->n_rows; first += BAND_ROWS) {
        int n_rows = MIN(BAND_ROWS, rows->n_rows - first);
        widen_rows(rows, first, n_rows, wide);
        b->matrix_load(b, m,
                       &(matrix_rows){rows->index, rows->first_row + first, n_rows, rows->n_cols, wide,
                                      .type = DTYPE_F32});
    }
    free(wide);
}

void weights_fill(weights *w, matrix *m, int index, int first_row, const char *name, int n_rows, int n_cols)
{
    matrix_rows rows;
    if (!w->files && loading(w) && index == 0 && first_row == 0)
        w->backend->matrix_randomize(w->backend, m, random_seed(w, name), RANDOM_BOUND);
    if (!w->files || !find(w, name, n_rows, n_cols, &rows))
        return;
    rows.index = index;
    rows.first_row = first_row;
    if (m->type == DTYPE_BF16 && matrix_type_is_coded(rows.type))
        load_widened(w->backend, m, &rows);
    else
        w->backend->matrix_load(w->backend, m, &rows);
}

static bool same_shape(const matmul_op *a, const matmul_op *b)
{
    return a->weights->type == b->weights->type && a->weights->count == b->weights->count &&
           a->weights->n_out == b->weights->n_out && a->weights->n_in == b->weights->n_in &&
           a->f32_out == b->f32_out && a->n_rows == b->n_rows && a->in_stride == b->in_stride &&
           a->out_stride == b->out_stride;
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
