/* What a request would cost on a worker, in estimated milliseconds: its own wait, and the delay to others. */
#pragma once

#include "image/encoding_work.h"
#include "router/cluster/worker.h"

enum { COST_RAMP_MS = 10000 }; /* for which a worker that joins a running cluster seems fuller than it is */

typedef struct {
    int64_t now_ms;
    int64_t n_prompt;
    const prompt_image_vec *images; /* may be NULL */
    double n_reply;                 /* expected */

    /* The longest prefix that any worker holds, and how many requests have found just that one lately. */
    int64_t n_known;
    uint32_t n_repeats;
} cost_request;

/* The prompts that the worker has still to compute, for any router. */
double cost_queue_ms(const worker *w, int64_t now_ms);

/* Computing the prompt from `n_cached` on, alone. */
double cost_compute_ms(const worker *w, const cost_request *r, int64_t n_cached);

/* The queue, the computing, and what that does to later prompts and to running streams. */
double cost_prefill_ms(const worker *w, const cost_request *r, int64_t n_cached);

/* Bringing in the pages that the decode worker lacks. */
double cost_transfer_ms(const worker *prefill, const cost_request *r, int64_t n_held);

/* The wait for pages, the reply in this worker's batch, and the slowing of the rest of the batch. */
double cost_decode_ms(const worker *w, const cost_request *r, int64_t n_held);

/* A small charge for the work that it was given lately. */
double cost_wear_ms(const worker *w);
