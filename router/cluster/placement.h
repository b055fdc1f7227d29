/* The choice of workers for a request: the least loaded, with ties broken in rotation. */
#pragma once

#include "options/options.h"
#include "router/cluster/worker.h"

/* Under --split auto, a decode worker prefills this many uncached tokens by itself. */
enum { AUTO_LOCAL_TOKENS = 1024 };

typedef struct {
    split_mode split;
    uint64_t turn;
} placement;

typedef struct {
    size_t n_prompt;
    size_t n_context; /* the least max_context that will do */

    /* What earlier attempts left behind; zeroed for the first. */
    const char *decode_class, *prompt_class; /* the numeric classes that gave the tokens so far */
    uint64_t failed_decode;                  /* used again only if there is no other */
    uint64_t failed_prefill;                 /* not used again */
    bool local_only;
} placement_need;

typedef struct {
    worker *decode;  /* NULL if none will do */
    worker *prefill; /* NULL if the decode worker is to prefill by itself */
    uint32_t local_limit;
    const char *foreign_class; /* for the decode worker's page keys */
} placement_choice;

placement_choice placement_choose(placement *p, const worker_vec *workers, const placement_need *need);
