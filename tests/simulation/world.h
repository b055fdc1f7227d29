/* One seed's cluster: the shipping router, prefill and decode state machines, with a toy model, and with
 * connections and transfers that only exist on the agenda. Nothing in it is freed before the seed ends, so an
 * appointment may outlive its worker. */
#pragma once

#include "base/buf.h"
#include "base/macros.h"
#include "deploy/baton/sim/agenda.h"
#include "router/cluster/cluster.h"
#include "tests/simulation/toy_model.h"
#include "tests/unit/unit.h"
#include "worker/cache_feed.h"
#include "worker/routers.h"
#include "worker/session.h"

#define TOY_NAME "toy"
#define TOY_WEIGHTS "w" /* what the routers serve */

enum { N_ROUTERS = 2, N_CLIENTS = 12, MAX_PROMPT = 260, MAX_REPLY = 120 };

/* A prompt that begins with this kills any worker that computes it. */
enum { DEADLY_TOKEN = TOY_VOCAB - 1 };

typedef struct sim_worker sim_worker;

typedef struct {
    double due_ms;
    uint8_t *bytes;
    size_t length;
} packet;

/* One TCP connection: in order, and without gaps until it breaks. */
typedef struct {
    sim_worker *worker;
    int router;
    bool to_worker;
    VEC(packet) queue;
    bool broke; /* and its sender has not yet looked */
} connection;

/* A worker's side of one router. */
typedef struct {
    session session;
    connection *out, *in; /* `in` is the router's newest, or NULL */
    double cut_until_ms;
} contact;

struct sim_worker {
    uint64_t id;
    char address[24], layout[2];
    bool alive, stepping, report_due;
    double frozen_until_ms;
    sim_worker *group; /* its first owner; the others follow that in `world.workers` */
    int n_owners;
    contact contacts[N_ROUTERS];

    role *role;
    toy_model model;
    step step;
    cache_feed feed;
    VEC(router_event) mail;
    VEC(transfer_event) ended;
    idmap sending, receiving;

    toy_page *slots; /* its host memory */
    double lane_free_ms[N_LANES], tick_ms;
    VEC(order_result) results;
};

typedef struct {
    cluster *cluster;
    double wake_ms;
} sim_router;

/* How often things happened, over all seeds, to show that the test reaches them. */
typedef struct {
    uint64_t answers, errors, cancellations, retries, preemptions, accepted, rejected, looked_up, cached,
        handoffs, snapshots, moves, moves_with_state;
    uint64_t window_hits, passed_windows, moves_with_windows;
    uint64_t held_up_steps, group_deaths;
    uint64_t late_pages, stale_messages, mixed_outputs, refusals;
    uint64_t pictured_answers, later_pieces, wants_after_preemption;
    uint64_t loads, unparkings, reads, bad_reads, disk_hangs;
    uint64_t hedged_with_state, hedged_with_windows;
    uint64_t borrowed, borrowed_with_state, borrowed_with_windows, missed, deaths_while_lending, inheritances;
} sightings;

typedef struct {
    uint64_t random;
    agenda agenda;
    sliding_rule sliding;
    int n_drafts, n_state_pages, n_tenants;
    bool stormy;        /* messages are repeated, transfers fail and logits go bad */
    bool leans_on_disk; /* workers have little host memory, and lose their pool's cache when they rest */
    sim_router routers[N_ROUTERS];
    VEC(sim_worker *) workers; /* a worker's id and address are its place here, from 1 */
    VEC(connection *) connections;
    VEC(struct transfer_end *) transfer_ends;
    VEC(struct disk_file) files;
    VEC(void *) errands;
} sim_world;

extern sim_world world;
extern sightings seen;

static inline uint32_t below(uint32_t bound)
{
    return random_below(&world.random, bound);
}

static inline bool storm_strikes(uint32_t one_in)
{
    return world.stormy && below(one_in) == 0;
}

static inline int64_t now_ms(void)
{
    return (int64_t)world.agenda.now_ms;
}

static inline void after(double delay_ms, void (*happen)(void *context), void *context)
{
    agenda_add(&world.agenda, world.agenda.now_ms + delay_ms, happen, context);
}

static inline bool is_frozen(const sim_worker *w)
{
    return world.agenda.now_ms < w->frozen_until_ms;
}

/* network.c */
void network_open(split_mode split, placement_policy placement);
void network_close(void);
connection *connection_open(sim_worker *w, int router, bool to_worker);
void connection_send(connection *c, const ProtobufCMessage *message);
void connection_break(connection *c);

/* transfers.c */
void transfers_attach(sim_worker *w, role_io *io);
void transfers_free(void);

/* storage.c. A scan tells the tiers what the disk has. */
tiers *storage_attach(sim_worker *w, page_pool *pool);
void storage_scan(tiers *t);
void storage_free(void);

/* workers.c. Workers start, die and drain in groups, mostly of one, which others of their role replace. */
void worker_start(const role_type *type, char layout, toy_class numerics);
void worker_hear(sim_worker *w, int router, Wire__ToWorker *message);
void worker_wake(void *context);
void worker_kill(sim_worker *w);
void worker_freeze(sim_worker *w, double until_ms);
void worker_drain(sim_worker *w, char next_layout, toy_class next_numerics);
void workers_free(void);

/* clients.c. Each checks its own reply as it comes. */
void clients_start(bool one_is_deadly);
bool clients_are_done(void);
void clients_free(void);
