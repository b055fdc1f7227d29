/* What a router knows about one worker. */
#pragma once

#include "base/error.h"
#include "base/vec.h"
#include "baton.pb-c.h"

typedef struct {
    uint64_t id, session;
    Wire__Status *status; /* the latest */
    void *link;           /* NULL if the worker is refused */
    char *refusal;        /* why, or NULL */
    bool connected;
    bool lost; /* it is forgotten at the next tick */
    bool reported_unreachable;
    uint64_t layout_group; /* equal for workers whose layouts are */
    int64_t met_ms, heard_ms;
    uint32_t n_requests; /* this router's own */
    uint64_t last_turn;  /* when placement last chose it */
} worker;

typedef VEC(worker *) worker_vec;

worker *worker_create(uint64_t id, const Wire__Status *status);
void worker_free(worker *w);
void worker_set_status(worker *w, const Wire__Status *status);

static inline bool worker_decodes(const worker *w)
{
    return w->status->role == WIRE__ROLE__ROLE_DECODE;
}

/* Whether it may be given new requests. */
static inline bool worker_is_ready(const worker *w)
{
    return w->connected && !w->lost && w->status->state == WIRE__WORKER_STATE__WORKER_READY;
}

const char *worker_role_name(const worker *w);
const char *worker_state_name(const worker *w);

/* False, naming the field, if the worker cannot serve this router's `model`. */
bool worker_suits(const worker *w, const char *model, error *why);

/* False, naming the first property that differs and both values, if KV cannot pass between the two. */
bool worker_layouts_agree(const worker *a, const worker *b, error *why);
