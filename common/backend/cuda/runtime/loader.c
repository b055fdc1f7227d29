#include "backend/cuda/runtime/loader.h"

#include <pthread.h>

#include "backend/cuda/product/product.h"
#include "backend/cuda/runtime/runtime.h"
#include "base/alloc.h"
#include "base/macros.h"

/* A piece is [rows | their scales]. */
enum {
    SCALES_AT = 16 << 20,
    CODES_PER_SCALE = E2M1_BLOCK / 2, /* in bytes, and at least */
    PIECE_BYTES = SCALES_AT + SCALES_AT / CODES_PER_SCALE,
    SHARE_BYTES = 2 << 20,
    MAX_SHARES = SCALES_AT / SHARE_BYTES
};

struct cuda_loader {
    cudaStream_t stream;
    char *pinned;           /* [2, PIECE_BYTES] */
    cudaEvent_t emptied[2]; /* the GPU has taken that half */
    int next_half;
    char *arrived; /* device, [PIECE_BYTES] */
};

cuda_loader *cuda_loader_create(cudaStream_t stream, error *err)
{
    cuda_loader *loader = xmalloc(sizeof *loader);
    *loader = (cuda_loader){
        .stream = stream, .pinned = cuda_alloc_host(2 * PIECE_BYTES), .arrived = cuda_alloc(PIECE_BYTES)};
    bool ok = (loader->pinned && loader->arrived) || FAIL(err, "too little memory is left to load weights");
    for (int i = 0; ok && i < 2; i++)
        ok = cuda_ok(cudaEventCreateWithFlags(&loader->emptied[i], cudaEventDisableTiming), "make an event",
                     err);
    if (ok)
        return loader;
    cuda_loader_free(loader);
    return NULL;
}

void cuda_loader_free(cuda_loader *loader)
{
    if (!loader)
        return;
    for (int i = 0; i < 2; i++)
        if (loader->emptied[i])
            cudaEventDestroy(loader->emptied[i]);
    cudaFreeHost(loader->pinned);
    cudaFree(loader->arrived);
    free(loader);
}

typedef struct {
    char *to;
    const char *from;
    size_t bytes;
    pthread_t thread;
    bool has_thread;
} share;

static void *copy_share(void *argument)
{
    const share *s = argument;
    memcpy(s->to, s->from, s->bytes);
    return NULL;
}

/* One thread that takes the page faults of a mapped file is several times slower than the bus. */
static void copy_in_parallel(char *to, const char *from, size_t bytes)
{
    share shares[MAX_SHARES];
    int n_shares = 0;
    for (size_t at = 0; at < bytes; at += SHARE_BYTES) {
        share *s = &shares[n_shares++];
        *s = (share){.to = to + at, .from = from + at, .bytes = MIN(SHARE_BYTES, bytes - at)};
        s->has_thread = at + s->bytes < bytes && pthread_create(&s->thread, NULL, copy_share, s) == 0;
        if (!s->has_thread)
            copy_share(s);
    }
    for (int i = 0; i < n_shares; i++)
        if (shares[i].has_thread)
            pthread_join(shares[i].thread, NULL);
}

/* A power of two, so that a piece of a coded matrix is whole blocks of scales or lies inside one. */
static int rows_in_piece(size_t row_bytes)
{
    CHECK(row_bytes > 0 && row_bytes <= SCALES_AT);
    int n_rows = 1;
    while (2 * n_rows * row_bytes <= SCALES_AT)
        n_rows *= 2;
    return n_rows;
}

static void send(const cuda_loader *loader, char *pinned, size_t at, const char *from, size_t bytes)
{
    copy_in_parallel(pinned + at, from, bytes);
    cudaMemcpyAsync(loader->arrived + at, pinned + at, bytes, cudaMemcpyHostToDevice, loader->stream);
}

void cuda_loader_load(cuda_loader *loader, const matrix *m, const matrix_rows *rows)
{
    size_t row_bytes = dtype_bytes(rows->type, rows->n_cols);
    size_t scale_bytes = dtype_bytes(rows->scale_type, scales_in_row(rows->type, rows->n_cols));
    int block_rows = scale_block_rows(rows->type),
        piece_rows = rows_in_piece(ROUND_UP(row_bytes, CODES_PER_SCALE));
    for (int done = 0; done < rows->n_rows; done += piece_rows) {
        matrix_rows piece = *rows;
        piece.first_row += done;
        piece.n_rows = MIN(piece_rows, rows->n_rows - done);
        piece.source = loader->arrived;
        piece.scales = loader->arrived + SCALES_AT;

        int half = loader->next_half;
        loader->next_half = !half;
        char *pinned = loader->pinned + half * PIECE_BYTES;
        cudaEventSynchronize(loader->emptied[half]);
        send(loader, pinned, 0, (const char *)rows->source + done * row_bytes, piece.n_rows * row_bytes);
        if (matrix_type_is_coded(rows->type))
            send(loader, pinned, SCALES_AT, (const char *)rows->scales + done / block_rows * scale_bytes,
                 CEIL_DIV(piece.n_rows, block_rows) * scale_bytes);
        cudaEventRecord(loader->emptied[half], loader->stream);
        cuda_matrix_store(m, &piece, loader->stream);
    }
}
