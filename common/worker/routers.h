/* A worker's connections to its routers, on a thread of their own, so that heartbeats go on through the
 * longest step. Calls come from the engine thread. */
#pragma once

#include "base/mailbox.h"
#include "rpc/rpc.h"
#include "worker/cache_feed.h"
#include "worker/load.h"

typedef struct routers routers;

typedef struct {
    uint32_t link;
    Wire__ToWorker
        *message; /* the reader frees it; NULL when the router was lost, and its requests with it */
} router_event;

/* Listens on `host` and dials `addresses` (HOST:PORT[,...]), but says nothing yet. */
routers *routers_open(const char *host, const char *addresses, uint64_t worker_id, error *err);

/* Announces the worker. What `status` points to must outlive `routers_close`. */
void routers_start(routers *r, const Wire__Status *status, const worker_load *load);

/* Gives what is still queued a moment to leave. */
void routers_close(routers *r);

/* Holds router_event items. */
mailbox *routers_events(routers *r);

/* `link` may be EVERY_ROUTER. */
void routers_send(routers *r, uint32_t link, Wire__ToRouter *message);
void routers_report(routers *r, const worker_load *load);
