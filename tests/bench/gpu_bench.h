/* What the benchmarks of GPU kernels share. */
#pragma once

#include "backend/backend.h"

/* Queues call number `index` of what is being timed. */
typedef void gpu_work(void *context, int index);

/* The median time of a call, over several runs of `n_calls`. */
bool gpu_time_us(backend *b, gpu_work *work, void *context, int n_calls, bool as_graph, double *median_us,
                 error *err);

/* Fills `bytes` of `kv`'s cache with random rows of its layout, which repeat. */
void gpu_fill_rows(backend *b, const paged_kv *kv, size_t bytes);
