/* What the cluster's parts share: cluster.c keeps the workers, and the others the requests. */
#pragma once

#include <sys/queue.h>

#include "base/idmap.h"
#include "base/sha256.h"
#include "router/cluster/cluster.h"
#include "router/cluster/placement.h"
#include "router/cluster/starters.h"

/* How often links are checked while there are generations. */
enum { BUSY_TICK_MS = 50 };

TAILQ_HEAD(generation_list, generation);

/* An image on its way to a worker. It may outlive both its attempt and the worker. */
typedef struct {
    uint64_t attempt, worker;
    uint32_t image;
    size_t n_sent;
} upload;

struct cluster {
    cluster_io io;
    model_identity served;
    bool quiet;
    uint64_t random;
    int64_t now_ms, next_tick_ms, next_ping_ms;

    worker_vec workers;
    idmap workers_by_id;
    starters starters;
    uint32_t last_max_context;
    placement *placement;
    cluster_totals totals;

    struct generation_list waiting, running; /* oldest first */
    size_t n_waiting;
    idmap attempts;             /* running generations, by their attempt's id */
    const generation *on_trial; /* the one running that may be killing workers, or NULL */
    sha256 *hash;

    VEC(upload) uploads; /* oldest first */
    size_t piece_bytes;
};

uint64_t cluster_mint_id(cluster *c);

/* Brings the next tick forward to at most `delay_ms` from now. */
void cluster_wake_within(cluster *c, int64_t delay_ms);

/* Addresses the message and sends it. A worker that does not take it is lost. */
void cluster_send(cluster *c, worker *w, Wire__ToWorker *message);

/* Any message about a request. */
void generations_receive(cluster *c, worker *from, const Wire__ToRouter *message);

/* Takes back every attempt that depends on a lost worker. */
void generations_leave(cluster *c, const worker *lost);

/* Starts, or gives up on, those that wait. */
void generations_tick(cluster *c);
