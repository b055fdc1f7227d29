/* What penalties need to know of each reply's tokens. It stays on the device, and a step sends only the news.
 */
#pragma once

#include "backend/backend.h"
#include "engine/step.h"

typedef struct {
    backend *backend;
    tally_op op; /* on the device */
    int max_tokens;
    VEC(tally_run) runs;
    token_vec tokens;
} histories;

static inline size_t histories_bytes(const step_limits *limits, int vocab)
{
    return sizeof(uint32_t) * limits->max_groups * vocab;
}

/* False when memory is short; close it even then. */
bool histories_open(histories *h, backend *b, const step_limits *limits, int vocab);
void histories_close(histories *h);

/* Queues the step's tallies. */
void histories_update(histories *h, const step *s);
