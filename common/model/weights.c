#include "model/weights.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/log.h"
#include "base/macros.h"
#include "base/vec.h"
#include "model/tensor_cuts.h"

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
    const quantisation *quantisation;
    const char *title; /* of those files, or NULL */
    read_ahead *reads;
    char prefix[NAME_SIZE / 2];
    bool failed, announced_rounding;
    error failure;
    size_t bytes;
    VEC(void *) objects;
    VEC(void *) buffers;
    VEC(matrix *) matrices;
    VEC(scratch) scratches;
    VEC(matmul_op) products;
};

weights *weights_create(backend *b, const safetensors *files, const quantisation *q, read_ahead *reads)
{
    weights *w = xcalloc(1, sizeof *w);
    w->backend = b;
    w->files = files;
    w->quantisation = q;
    w->reads = reads;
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

void weights_switch(weights *w, const char *title, const safetensors *files, const quantisation *q)
{
    w->title = w->failed ? NULL : title;
    w->files = files;
    w->quantisation = q;
}

bool weights_ok(const weights *w, error *err)
{
    if (w->failed)
        *err = w->failure;
    if (w->failed && w->title)
        error_prefix(err, "%s", w->title);
    return !w->failed;
}

void weights_fail(weights *w, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    if (!w->failed)
        vsnprintf(w->failure.message, sizeof w->failure.message, format, args);
    va_end(args);
    w->failed = true;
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
    weights_fail(w, "too little memory: %s ran out after %.1f GB of the model", w->backend->name,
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

typedef struct {
    char text[NAME_SIZE];
} full_name;

static full_name name_in_full(const weights *w, const char *name)
{
    full_name full;
    snprintf(full.text, sizeof full.text, "%s%s", w->prefix, name);
    return full;
}

/* The part of an array that goes with `rows`, of which it has `n_rows`; or all of it, if it is transposed. */
static void want_rows(const weights *w, const stored_matrix *m, cut rows, tensor array, size_t n_rows,
                      size_t n_cols)
{
    size_t row_bytes = dtype_bytes(array.type, n_cols), first = 0, end = n_rows;
    if (m->packing == PACKED_BY_ROWS && rows.whole) {
        first = rows.first * n_rows / m->n_rows;
        end =
            MIN(n_rows, CEIL_DIV((rows.first + (size_t)rows.count * MAX(rows.step, 1)) * n_rows, m->n_rows));
    }
    read_ahead_want(w->reads, (const char *)array.data + first * row_bytes, (end - first) * row_bytes);
}

static bool find(weights *w, const char *name, cut rows, int n_cols, stored_matrix *out)
{
    full_name full = name_in_full(w, name);
    w->failed = w->failed || !stored_matrix_find(w->files, w->quantisation, full.text, rows.whole, n_cols,
                                                 out, &w->failure);
    if (w->failed)
        return false;
    want_rows(w, out, rows, out->items, out->n_rows, n_cols);
    if (out->scales.data)
        want_rows(w, out, rows, out->scales, CEIL_DIV(out->n_rows, out->block_rows),
                  CEIL_DIV(n_cols, out->block_cols));
    if (loading(w) && !stored_matrix_is_in_order(out))
        weights_fail(
            w, "tensor %s has groups that are scattered over its columns (act-order), which is not supported",
            full.text);
    return loading(w);
}

bool weights_are_random(const weights *w)
{
    return !w->files;
}

bool weights_have_any(const weights *w, const char *name)
{
    return w->files && stored_matrix_exists(w->files, name_in_full(w, name).text);
}

bool weights_have(const weights *w, const char *name, int n_rows, int n_cols)
{
    return w->files && stored_matrix_find(w->files, w->quantisation, name_in_full(w, name).text, n_rows,
                                          n_cols, &(stored_matrix){0}, &(error){0});
}

const int32_t *weights_counting(weights *w, int count, int step)
{
    int32_t *numbers = xcalloc(count, sizeof *numbers);
    for (int i = 0; i < count; i++)
        numbers[i] = i * step;
    const int32_t *on_device = weights_constant(w, numbers, count * sizeof *numbers);
    free(numbers);
    return on_device;
}

const int32_t *weights_ids(weights *w, const char *name, int n_rows, int n_cols, int limit)
{
    size_t count = (size_t)n_rows * n_cols;
    int32_t *ids = xcalloc(count, sizeof *ids);
    uint64_t seed = random_seed(w, name);
    for (size_t i = 0; i < count && !w->files; i++)
        ids[i] = (int32_t)random_below(&seed, limit);
    w->failed = w->failed || (w->files && !safetensors_read_ids(w->files, name_in_full(w, name).text, n_rows,
                                                                n_cols, limit, ids, &w->failure));
    const int32_t *on_device = weights_constant(w, ids, count * sizeof *ids);
    free(ids);
    return on_device;
}

float *weights_room_to_read(const weights *w, size_t count)
{
    return xcalloc(loading(w) ? count : 0, sizeof(float));
}

bool weights_read_rows(weights *w, const char *name, cut rows, int n_cols, float *out)
{
    stored_matrix found;
    if (w->files && find(w, name, rows, n_cols, &found)) {
        tensor_widen(&found, (cut){rows.first, MAX(rows.count, 1), rows.whole, rows.step}, uncut(n_cols),
                     out);
    } else if (loading(w)) {
        uint64_t seed = random_seed(w, name);
        for (size_t i = 0; i < (size_t)MAX(rows.count, 1) * n_cols; i++)
            out[i] = bf16_to_float(matrix_random_item(seed, i, RANDOM_BOUND));
    }
    return loading(w);
}

bool weights_read(weights *w, const char *name, int n_rows, int n_cols, float *out)
{
    return weights_read_rows(w, name, uncut(n_rows), n_cols, out);
}

const float *weights_norm_plus(weights *w, const char *name, int width, float offset)
{
    float *values = xcalloc(width, sizeof *values);
    weights_read(w, name, 0, width, values);
    for (int i = 0; i < width; i++)
        values[i] = w->files ? values[i] + offset : 1;
    const float *memory = weights_constant(w, values, width * sizeof *values);
    free(values);
    return memory;
}

const float *weights_floats(weights *w, const char *name, int n_rows, int n_cols)
{
    size_t count = (size_t)MAX(n_rows, 1) * n_cols;
    float *values = xcalloc(count, sizeof *values);
    weights_read(w, name, n_rows, n_cols, values);
    const float *memory = weights_constant(w, values, count * sizeof *values);
    free(values);
    return memory;
}

weight_format weights_format_for(const weights *w, const char *name, cut rows, cut cols)
{
    full_name full = name_in_full(w, name);
    stored_matrix whole = {.n_rows = rows.whole, .n_cols = cols.whole};
    if (!w->files) {
        whole.format = quantisation_format_of(w->quantisation, full.text);
        whole.block_rows = whole.format.block_rows;
        whole.block_cols = whole.format.block_cols;
    } else if (!stored_matrix_find(w->files, w->quantisation, full.text, rows.whole, cols.whole, &whole,
                                   &(error){0})) {
        return FORMAT_BF16; /* Filling it will say why. */
    }
    return tensor_format_for(&whole, rows, cols);
}

weight_format weights_common_format(weight_format a, weight_format b)
{
    if (a.element == DTYPE_U4 && b.element == DTYPE_U4)
        return FORMAT_INT4(MIN(a.block_cols, b.block_cols), a.has_zeros || b.has_zeros);
    return format_equal(a, b) ? a : FORMAT_BF16;
}

/* On the backend that takes the most. A GPU pads four-bit rows to spans of 128 columns, rounds a span's
 * scales and zeros up to a power of two bytes, and gives each such row an F32. */
static size_t most_row_bytes(const matrix *m)
{
    weight_format f = m->format;
    if (!dtype_is_four_bit(f.element))
        return matrix_row_bytes(m);
    size_t needed = scales_in_row(f, E4M3_BLOCK) * (dtype_size(f.scale_type) + f.has_zeros), scale_bytes = 4;
    while (scale_bytes < needed)
        scale_bytes *= 2;
    return CEIL_DIV(m->n_in, E4M3_BLOCK) * (E4M3_BLOCK / 2 + scale_bytes) + sizeof(float);
}

matrix *weights_matrix_in(weights *w, weight_format format, int count, int n_out, int n_in)
{
    matrix *m = weights_object(w, sizeof *m);
    *m = (matrix){count, ROUND_UP(n_out, WIDTH_ALIGN), ROUND_UP(n_in, WIDTH_ALIGN), .format = format};
    w->bytes += (size_t)count * m->n_out * most_row_bytes(m);
    if (!loading(w))
        return m;
    if (w->backend->matrix_alloc(w->backend, m))
        vec_push(&w->matrices, m);
    else
        ran_out_of_memory(w);
    return m;
}

static void announce_rounding(weights *w, const char *name, dtype source)
{
    if (w->announced_rounding || (source != DTYPE_F16 && source != DTYPE_F32))
        return;
    w->announced_rounding = true;
    log_warn("%s matrices, such as %s, are rounded to BF16; performance.md in the manual gives the cost",
             source == DTYPE_F16 ? "F16" : "F32", name_in_full(w, name).text);
}

void weights_randomize(weights *w, matrix *m, const char *name, int n_before)
{
    size_t n_items = (size_t)n_before * m->n_out * m->n_in;
    uint64_t n_draws = format_is_coded(m->format) ? dtype_bytes(m->format.element, n_items) : n_items;
    if (loading(w))
        w->backend->matrix_randomize(w->backend, m, random_seed(w, name) + n_draws * RANDOM_STRIDE,
                                     RANDOM_BOUND);
}

/* False if there is nothing more to do. */
static bool begin_fill(weights *w, tensor_place to, const char *name, cut rows, cut cols,
                       stored_matrix *found)
{
    if (!w->files && to.index == 0 && to.first_row == 0)
        weights_randomize(w, to.matrix, name, 0);
    if (!w->files || !find(w, name, rows, cols.whole, found))
        return false;
    announce_rounding(w, name, found->items.type);
    return true;
}

void weights_fill_cut(weights *w, matrix *m, int index, int first_row, const char *name, cut rows, cut cols)
{
    tensor_place to = {.matrix = m, .index = index, .first_row = first_row};
    stored_matrix found;
    if (begin_fill(w, to, name, rows, cols, &found))
        tensor_load(w->backend, to, &found, rows, cols);
}

void weights_fill_transposed(weights *w, matrix *m, int index, int first_row, const char *name, cut rows,
                             cut cols)
{
    tensor_place to = {.matrix = m, .index = index, .first_row = first_row};
    stored_matrix found;
    if (begin_fill(w, to, name, rows, cols, &found))
        tensor_load_transposed(w->backend, to, &found, rows, cols);
}

static bool same_shape(const matmul_op *a, const matmul_op *b)
{
    return format_equal(a->weights->format, b->weights->format) && a->weights->count == b->weights->count &&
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
