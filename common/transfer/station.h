/* What the sending and the receiving side of the protocol share. Transfer thread only, but for the totals. */
#pragma once

#include <stdatomic.h>

#include "transfer/staging.h"

typedef struct {
    transfer_config config;
    rank_pages pages;
    leg_room room;
    size_t message_bytes;
    carrier *carrier;
    staging *staging;
    mailbox *events;
    bool payload_was_lost; /* the carrier has given back a buffer with a failure */
    _Atomic uint64_t total_bytes, busy_us;
    int64_t busy_until_us;
} station;

typedef enum {
    COMMAND_EXPECT,
    COMMAND_BEGIN,
    COMMAND_PAGES,
    COMMAND_LAST,
    COMMAND_CANCEL,
    COMMAND_STOP
} command_kind;

/* A call of transfer.h, on its way to the thread. */
typedef struct {
    command_kind kind;
    uint64_t id, peer;
    int32_t *pages;
    size_t n_pages, n_sliding;
    void *data; /* the peer's address, or the record */
    size_t data_bytes;
} command;

/* One side of the protocol. */
typedef struct side side;
struct side {
    void (*free)(side *self);
    void (*on_command)(side *self, const command *c);
    void (*on_message)(side *self, const wire_header *header, const carrier_event *event);
    /* The caller returns the parcel afterwards. Only for parcels whose transfer is alive. */
    void (*on_moved)(side *self, parcel *p, const char *failure);
    void (*on_lost)(side *self, uint64_t link, const char *failure);
    /* Starts what can start and ends what is late. Returns when to call again at the latest. */
    int64_t (*advance)(side *self, int64_t now_ms);
};

side *sender_create(station *st);
side *receiver_create(station *st);

/* Pages go one way on a link: from the end that made it. */
bool sender_has_link(const side *self, uint64_t link);

/* Fills in the version and the layout. `p` may be NULL. */
void station_send(station *st, uint64_t link, wire_header header, parcel *p);
void station_abort(station *st, uint64_t link, uint64_t id, const char *reason);

void station_post(station *st, transfer_event event);

/* Posts the event of a transfer that did not succeed: FAILED, or CANCELLED if `cause` is NULL. */
void station_report(station *st, uint64_t id, const error *cause);

bool station_leg(const station *st, rank_share other, bool receives, bool is_state, leg *out, error *err);

bool station_gather(station *st, const leg *l, const leg_message *m, uint64_t *checksum, error *err);
bool station_scatter(station *st, const leg *l, const leg_message *m, error *err);

static inline size_t station_pages_per_message(const station *st, const leg *l)
{
    return st->message_bytes / l->page_bytes;
}

/* Adds a parcel that arrived to the totals. */
void station_count(station *st, const parcel *p);

uint64_t record_checksum(const void *record, size_t bytes);
