/* What each worker would find of one prompt: in its pool, in its lower tiers, and at a peer where fetching is
 * quicker than computing. A zeroed one is ready for hits_begin. */
#pragma once

#include "router/cluster/claim.h"
#include "router/cluster/cost.h"
#include "router/index/prompt_keys.h"

/* The worker that has most to give those of one kind. */
typedef struct {
    uint64_t kind;
    const worker *worker; /* or NULL */
    uint32_t n_pages, n_pooled;
} lender;

typedef struct {
    /* The caller's, until the next hits_begin */
    const worker_vec *workers;
    prompt_keys *keys;
    const cost_request *request;

    sha256 *hash;
    VEC(match) matches; /* one for each worker */
    VEC(lender) lenders;
} hits;

void hits_free(hits *h);

void hits_begin(hits *h, const worker_vec *workers, prompt_keys *keys, const cost_request *request);

/* The prompt's keys on that worker, if its pages have this origin. NULL if it keeps no cache. */
const uint64_t *hits_keys(hits *h, const worker *w, const digest *origin);

/* Of the worker at `index`, were it to compute the prompt. */
hit hits_for_computing(hits *h, size_t index, bool may_borrow);

/* Were it to receive the prompt's KV, with that origin, from another. It then needs no snapshot, and reads no
 * disk. */
hit hits_for_receiving(hits *h, size_t index, const digest *origin);

/* What the worker is to be told. */
peer_offer hits_offer(const hits *h, const worker *borrower, const hit *found);
