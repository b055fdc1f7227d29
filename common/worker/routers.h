/* A worker's connections to its routers, on a thread of their own, so that heartbeats go on through the
 * longest step. Calls come from the engine thread. */
#pragma once

#include "base/mailbox.h"
#include "rpc/rpc.h"
#include "worker/cache_feed.h"
#include "worker/load.h"
#include "worker/vitals.h"

typedef struct routers routers;

typedef struct {
    uint32_t link; /* below MAX_ROUTERS; another router may get it after this one was lost */
    Wire__ToWorker
        *message; /* the reader frees it; NULL when the router was lost, and its requests with it */
} router_event;

/* Listens and starts to look for routers, and tells them that the worker is loading. While `v` says that the
 * engine is stuck, they are told to place their requests elsewhere. It tells `v` whether they accept the
 * worker. */
routers *routers_open(const options *flags, uint64_t worker_id, Wire__Role wire_role, vitals *v, error *err);

/* As discovery_kv_address. */
net_address routers_kv_address(routers *r);

/* Announces the worker. What `status` points to must outlive `routers_close`. */
void routers_start(routers *r, const Wire__Status *status, const worker_load *load);

/* Gives what is still queued a moment to leave. */
void routers_close(routers *r);

/* Holds router_event items. */
mailbox *routers_events(routers *r);

/* `link` may be EVERY_ROUTER. */
void routers_send(routers *r, uint32_t link, Wire__ToRouter *message);
void routers_report(routers *r, const worker_load *load);
