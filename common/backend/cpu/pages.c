/* Moves pages for the transfer thread, on that thread alone: the pool belongs to the one that computes. */
#include "backend/cpu/cpu.h"

static uint64_t sum_words(backend *b, const void *data, size_t bytes, uint64_t first_index)
{
    return cpu_of(b)->kernels->sum_words(data, bytes / sizeof(uint64_t), first_index);
}

/* A piece is one layer of one page. The staging buffer holds them in order. */
static char *piece_in_pool(const page_copy_op *op, size_t piece)
{
    size_t layer = piece % op->store.n_layers;
    int32_t page = op->pages[piece / op->store.n_layers];
    CHECK(page >= 0 && page < op->store.n_pages);
    return (char *)op->store.base + (layer * op->store.n_pages + page) * op->store.layer_page_bytes;
}

bool cpu_pages_gather(backend *b, const page_copy_op *op, uint64_t *checksum, error *err)
{
    (void)err;
    size_t bytes = op->store.layer_page_bytes;
    *checksum = 0;
    for (size_t piece = 0; piece < (size_t)op->n_pages * op->store.n_layers; piece++) {
        const char *staged = memcpy((char *)op->staging + piece * bytes, piece_in_pool(op, piece), bytes);
        *checksum += sum_words(b, staged, bytes, piece * bytes / sizeof *checksum);
    }
    return true;
}

bool cpu_pages_scatter(backend *b, const page_copy_op *op, error *err)
{
    (void)b, (void)err;
    size_t bytes = op->store.layer_page_bytes;
    for (size_t piece = 0; piece < (size_t)op->n_pages * op->store.n_layers; piece++)
        memcpy(piece_in_pool(op, piece), (const char *)op->staging + piece * bytes, bytes);
    return true;
}

bool cpu_checksum(backend *b, const void *staging, size_t bytes, uint64_t *checksum, error *err)
{
    (void)err;
    *checksum = sum_words(b, staging, bytes, 0);
    return true;
}

void cpu_copy_columns(backend *b, backend_stream *stream, const copy_columns_op *op)
{
    (void)b, (void)stream;
    for (size_t row = 0; row < op->n_rows; row++)
        memcpy(op->out + row * op->out_bytes, op->in + row * op->in_bytes, op->bytes);
}
