/* Divides one machine among the workers, or groups of them, of `baton up`. */
#pragma once

#include "options/options.h"

typedef struct {
    int n_cores;
    int n_gpus; /* that workers may be spread over; matters for the devices "auto" and "cuda" */
} machine;

typedef struct {
    program role;
    char device[24]; /* of its first rank */
    int tp, dp, threads;
    double memory_share;
    bool shares_gpu; /* with a worker that it may exchange KV with */
} worker_plan;

/* Whether workers go over all GPUs, which must then be counted. */
bool plan_spreads(const options *o);

/* What --prefill says, or else one, unless workers would share a GPU: that is slower than not splitting, and
 * holds the weights twice. */
int plan_prefill_workers(const options *o, const machine *m);

/* Decode workers come first, and `index` is below n_decode + n_prefill. */
worker_plan plan_worker(const options *o, const machine *m, int index);
