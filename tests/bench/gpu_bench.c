#include "tests/bench/gpu_bench.h"

#include "base/alloc.h"
#include "base/clock.h"
#include "base/macros.h"

enum { N_TIMINGS = 7, N_DISTINCT_ROWS = 8192 };

bool gpu_time_us(backend *b, gpu_work *work, void *context, int n_calls, bool as_graph, double *median_us,
                 error *err)
{
    backend_graph *graph = NULL;
    if (as_graph) {
        b->graph_begin(b);
        for (int i = 0; i < n_calls; i++)
            work(context, i);
        if (!(graph = b->graph_end(b, err)))
            return false;
    }
    double sorted[N_TIMINGS];
    bool ok = b->finish(b, err);
    for (int n = 0; n < N_TIMINGS; n++) {
        int64_t start_us = clock_us();
        for (int i = 0; i < n_calls && !graph; i++)
            work(context, i);
        if (graph)
            b->graph_launch(b, graph);
        ok = ok && b->finish(b, err);
        double us = (double)(clock_us() - start_us) / n_calls;
        int at = n;
        for (; at > 0 && sorted[at - 1] > us; at--)
            sorted[at] = sorted[at - 1];
        sorted[at] = us;
    }
    if (graph)
        b->graph_release(b, graph);
    *median_us = sorted[N_TIMINGS / 2];
    return ok;
}

void gpu_fill_rows(backend *b, const paged_kv *kv, size_t bytes)
{
    const fp8_row *f = &kv->fp8;
    size_t row_bytes = kv_row_bytes(kv), n_rows = bytes / row_bytes;
    CHECK(n_rows >= N_DISTINCT_ROWS);
    char *rows = xcalloc(N_DISTINCT_ROWS, row_bytes);
    bf16 *channels = xcalloc(kv->row_width, sizeof *channels);
    for (int row = 0; row < N_DISTINCT_ROWS; row++) {
        for (int i = 0; i < kv->row_width; i++)
            channels[i] = matrix_random_item(row, i, sqrtf(3));
        fp8_row_store(f, rows + row * row_bytes, 0, channels, f->n_coded);
        fp8_row_store(f, rows + row * row_bytes, f->n_coded, channels + f->n_coded,
                      kv->row_width - f->n_coded);
    }
    b->upload(b, kv->cache, rows, N_DISTINCT_ROWS * row_bytes);
    for (size_t row = N_DISTINCT_ROWS; row < n_rows; row *= 2)
        b->copy_rows(b, &(copy_rows_op){.in = kv->cache,
                                        .out = (char *)kv->cache + row * row_bytes,
                                        .n_rows = (int)MIN(row, n_rows - row),
                                        .row_bytes = (int)row_bytes});
    free(channels);
    free(rows);
}
