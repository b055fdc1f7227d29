/* The sending side: transfers take turns, one message each, so a short one passes a long one. */
#include <inttypes.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/vec.h"
#include "transfer/station.h"

/* A restarted peer has a new id and address, so this delays only calls to the dead. */
enum { RECONNECT_AFTER_MS = 2000 };

typedef struct {
    uint64_t id;
    uint64_t link; /* 0 once it is lost */
    void *address;
    size_t address_length;
    int64_t moved_ms; /* when a payload last reached it */
    int64_t lost_ms;
    error loss;
} peer;

/* One leg of a transfer. */
typedef struct {
    uint64_t id;
    peer *peer;
    leg leg;
    bool takes_record;
    parcel_kind page_parcels;
    VEC(int32_t) pages;     /* all that were handed over */
    size_t n_ready, n_sent; /* on the wire */
    void *record;
    size_t record_bytes;
    bool has_last, end_sent;
    int n_parcels;
    int64_t active_ms; /* when it last got on, or began to wait */
} outgoing;

typedef struct {
    side side;
    station *st;
    VEC(peer *) peers;
    VEC(outgoing *) turns; /* whoever sent last is at the back */
} sender;

/* Any of its legs. */
static outgoing *find(const sender *s, uint64_t id)
{
    for (size_t i = 0; i < s->turns.count; i++) {
        if (s->turns.items[i]->id == id)
            return s->turns.items[i];
    }
    return NULL;
}

static outgoing *find_leg(const sender *s, const wire_header *h, uint64_t link)
{
    for (size_t i = 0; i < s->turns.count; i++) {
        outgoing *o = s->turns.items[i];
        if (o->id == h->id && o->peer->link == link &&
            (h->kind == WIRE_ABORT || o->leg.is_state == h->is_state))
            return o;
    }
    return NULL;
}

static void leave_turns(sender *s, const outgoing *o)
{
    size_t index = 0;
    while (s->turns.items[index] != o)
        index++;
    vec_remove(&s->turns, index);
}

static void forget(sender *s, outgoing *o)
{
    leave_turns(s, o);
    staging_disown(s->st->staging, o);
    vec_free(&o->pages);
    free(o->record);
    free(o);
}

/* Ends its legs at both ends; a NULL `cause` cancels. */
static void give_up(sender *s, uint64_t id, const error *cause)
{
    for (outgoing *o; (o = find(s, id)); forget(s, o))
        station_abort(s->st, o->peer->link, id, cause ? cause->message : "cancelled");
    station_report(s->st, id, cause);
}

static void finish_if_whole(sender *s, uint64_t id)
{
    if (!find(s, id))
        station_post(s->st, (transfer_event){.id = id, .outcome = TRANSFER_DONE});
}

static void forget_peer(sender *s, size_t index)
{
    free(s->peers.items[index]->address);
    free(s->peers.items[index]);
    vec_remove(&s->peers, index);
}

static peer *find_or_connect(sender *s, uint64_t id, const char *address, size_t length)
{
    for (size_t i = s->peers.count; i-- > 0;) {
        peer *p = s->peers.items[i];
        if (!p->link && clock_ms() >= p->lost_ms + RECONNECT_AFTER_MS)
            forget_peer(s, i);
        else if (p->id == id && p->address_length == length && !memcmp(p->address, address, length))
            return p;
    }
    peer *p = xmalloc(sizeof *p);
    *p = (peer){.id = id, .address = xmemdup(address, length), .address_length = length};
    p->link = s->st->carrier->connect(s->st->carrier, address, length, &p->loss);
    p->lost_ms = clock_ms();
    vec_push(&s->peers, p);
    return p;
}

/* Ranks that have the same shard take the receivers in turn. */
static bool serves(const station *st, int receiver, rank_share wanted, bool is_state)
{
    shard own = share_part(st->pages.own, is_state);
    int n_copies = MAX(1, st->config.n_ranks / own.count);
    return (!is_state || state_has_own_legs(st->pages.own, wanted)) &&
           shards_overlap(own, share_part(wanted, is_state)) &&
           receiver % n_copies == st->config.rank % n_copies;
}

static bool begin_leg(sender *s, outgoing o, const wire_address *to, bool is_state, error *err)
{
    if (!o.peer->link)
        return FAIL(err, "%s", o.peer->loss.message);
    if (!station_leg(s->st, to->held, false, is_state, &o.leg, err))
        return false;
    o.page_parcels = to->on_device ? PARCEL_PAGES : PARCEL_HOST_PAGES;
    vec_push(&s->turns, xmemdup(&o, sizeof o));
    wire_header header = {
        .kind = WIRE_BEGIN, .is_state = is_state, .id = o.id, .from = s->st->pages.own, .to = to->held};
    station_send(s->st, o.peer->link, header, NULL);
    return true;
}

static bool begin_legs(sender *s, const command *c, error *err)
{
    const char *next = c->data, *end = next + c->data_bytes;
    for (int receiver = 0; !receiver || next < end; receiver++) {
        wire_address to = {0};
        size_t left = end - next;
        memcpy(&to, next, MIN(left, sizeof to));
        if (left < sizeof to + to.carrier_bytes || to.held.rows.index >= to.held.rows.count ||
            to.held.state.index >= to.held.state.count)
            return FAIL(err, "the peer's address is malformed");
        for (int is_state = 0; is_state < 2; is_state++) {
            if (!serves(s->st, receiver, to.held, is_state))
                continue;
            outgoing o = {.id = c->id,
                          .peer = find_or_connect(s, c->peer, next + sizeof to, to.carrier_bytes),
                          .takes_record = receiver == 0 && !is_state};
            if (!begin_leg(s, o, &to, is_state, err))
                return false;
        }
        next += sizeof to + to.carrier_bytes;
    }
    return true;
}

static void begin(sender *s, const command *c)
{
    error err;
    if (find(s, c->id)) {
        error_set(&err, "transfer %" PRIx64 " was begun twice", c->id);
        give_up(s, c->id, &err);
        station_report(s->st, c->id, &err);
    } else if (begin_legs(s, c, &err)) {
        finish_if_whole(s, c->id);
    } else {
        give_up(s, c->id, &err);
    }
}

static bool has_unsent(const outgoing *o)
{
    return o->n_sent < o->n_ready || (o->has_last && !o->end_sent);
}

static void add_pages(outgoing *o, const command *c)
{
    CHECK(!o->has_last);
    if (!o->n_parcels && !has_unsent(o))
        o->active_ms = clock_ms();
    vec_append(&o->pages, c->pages, c->n_pages);
    o->has_last = c->kind == COMMAND_LAST;
    o->n_ready = o->has_last                         ? leg_count_pages(&o->leg, o->pages.count)
                 : o->leg.is_state || o->leg.is_idle ? 0
                                                     : o->pages.count;
    if (c->data_bytes && o->takes_record) {
        o->record = xmemdup(c->data, c->data_bytes);
        o->record_bytes = c->data_bytes;
    }
}

static bool close_lists(sender *s, const command *c)
{
    for (size_t i = 0; i < s->turns.count; i++)
        if (s->turns.items[i]->id == c->id &&
            !leg_close_list(&s->turns.items[i]->leg, c->n_pages, c->n_sliding))
            return false;
    return true;
}

static void on_command(side *self, const command *c)
{
    sender *s = (sender *)self;
    error err;
    if (c->kind == COMMAND_BEGIN) {
        begin(s, c);
    } else if (!find(s, c->id)) {
        return;
    } else if (c->kind == COMMAND_CANCEL) {
        give_up(s, c->id, NULL);
    } else if (c->data_bytes > TRANSFER_MAX_RECORD_BYTES) {
        error_set(&err, "a record of %zu bytes is over the limit of %d", c->data_bytes,
                  TRANSFER_MAX_RECORD_BYTES);
        give_up(s, c->id, &err);
    } else if (c->kind == COMMAND_LAST && !close_lists(s, c)) {
        error_set(&err, "its last pages are too few to be a state or a window");
        give_up(s, c->id, &err);
    } else {
        for (size_t i = 0; i < s->turns.count; i++)
            if (s->turns.items[i]->id == c->id)
                add_pages(s->turns.items[i], c);
    }
}

static void on_message(side *self, const wire_header *header, const carrier_event *event)
{
    sender *s = (sender *)self;
    if (event->offer)
        s->st->carrier->decline(s->st->carrier, event->offer);
    outgoing *o = find_leg(s, header, event->link);
    error err;
    if (!o) {
        if (header->kind == WIRE_PROBE)
            station_abort(s->st, event->link, header->id, "it has no such transfer");
    } else if (header->kind == WIRE_PROBE) {
        station_send(s->st, event->link,
                     (wire_header){.kind = WIRE_ALIVE, .is_state = o->leg.is_state, .id = o->id}, NULL);
    } else if (header->kind == WIRE_STORED && o->end_sent) {
        forget(s, o);
        finish_if_whole(s, header->id);
    } else if (header->kind == WIRE_ABORT) {
        error_set(&err, "the receiver refused: %s", header->reason);
        forget(s, o);
        give_up(s, header->id, &err);
    } else {
        error_set(&err, "an unexpected message of kind %" PRIu32 " came from the receiver", header->kind);
        give_up(s, o->id, &err);
    }
}

static void on_moved(side *self, parcel *p, const char *failure)
{
    sender *s = (sender *)self;
    outgoing *o = p->owner;
    if (failure) {
        error err;
        error_set(&err, "lost the receiver: %s", failure);
        give_up(s, o->id, &err);
        return;
    }
    o->n_parcels--;
    o->active_ms = o->peer->moved_ms = clock_ms();
}

static void on_lost(side *self, uint64_t link, const char *failure)
{
    sender *s = (sender *)self;
    error err;
    error_set(&err, "lost the receiver: %s", failure);
    for (size_t i = s->turns.count; i-- > 0;) {
        if (i < s->turns.count && s->turns.items[i]->peer->link == link)
            give_up(s, s->turns.items[i]->id, &err);
    }
    for (size_t i = 0; i < s->peers.count; i++) {
        peer *p = s->peers.items[i];
        if (p->link == link) {
            p->link = 0;
            p->lost_ms = clock_ms();
            p->loss = err;
        }
    }
}

static void dispatch(sender *s, outgoing *o, wire_header header, parcel *p)
{
    header.id = o->id;
    header.is_state = o->leg.is_state;
    header.first_page = o->n_sent;
    station_send(s->st, o->peer->link, header, p);
    o->n_sent += header.n_pages;
    o->n_parcels += p != NULL;
    o->active_ms = clock_ms();
    leave_turns(s, o);
    vec_push(&s->turns, o);
}

/* These two return false if they must wait for a parcel. */
static bool send_pages(sender *s, outgoing *o)
{
    station *st = s->st;
    wire_header header = {.kind = WIRE_PAGES,
                          .n_pages = MIN(o->n_ready - o->n_sent, station_pages_per_message(st, &o->leg))};
    parcel *p = staging_take(st->staging, o->peer->link, header.n_pages * o->leg.page_bytes, o->page_parcels,
                             false, o);
    if (!p)
        return false;
    leg_message m = {.listed = o->pages.items,
                     .n_listed = o->pages.count,
                     .first = o->n_sent,
                     .count = (int)header.n_pages,
                     .staging = p->payload.data};
    error err;
    if (station_gather(st, &o->leg, &m, &header.checksum, &err)) {
        dispatch(s, o, header, p);
    } else {
        staging_return(st->staging, p);
        give_up(s, o->id, &err);
    }
    return true;
}

static bool send_end(sender *s, outgoing *o)
{
    parcel *p = NULL;
    if (o->record_bytes) {
        p = staging_take(s->st->staging, o->peer->link, o->record_bytes, PARCEL_RECORD, false, o);
        if (!p)
            return false;
        memcpy(p->payload.data, o->record, o->record_bytes);
    }
    o->end_sent = true;
    dispatch(s, o, (wire_header){.kind = WIRE_END, .checksum = record_checksum(o->record, o->record_bytes)},
             p);
    return true;
}

static int64_t deadline_ms(const sender *s, const outgoing *o)
{
    if (o->n_parcels || o->end_sent)
        return o->active_ms + s->st->config.stall_ms;
    /* Waiting for its turn on a link that moves is no stall. */
    if (has_unsent(o))
        return MAX(o->active_ms, o->peer->moved_ms) + s->st->config.stall_ms;
    return INT64_MAX;
}

static int64_t advance(side *self, int64_t now_ms)
{
    sender *s = (sender *)self;
    int64_t next_ms = INT64_MAX;
    for (size_t i = 0; i < s->turns.count; i++) {
        outgoing *o = s->turns.items[i];
        next_ms = MIN(next_ms, deadline_ms(s, o));
        if (now_ms >= deadline_ms(s, o)) {
            error err;
            error_set(&err, "stalled: nothing reached the receiver for %d ms", s->st->config.stall_ms);
            give_up(s, o->id, &err);
            return now_ms;
        }
    }
    bool any_waits = false;
    for (size_t i = 0; i < s->turns.count; i++) {
        outgoing *o = s->turns.items[i];
        if (!has_unsent(o))
            continue;
        /* One gather at a time, so that the carrier moves it during the next. */
        if (o->n_sent < o->n_ready ? send_pages(s, o) : send_end(s, o))
            return now_ms;
        any_waits = true;
    }
    return any_waits ? MIN(next_ms, staging_retry_ms(s->st->staging, now_ms)) : next_ms;
}

static void sender_free(side *self)
{
    sender *s = (sender *)self;
    while (s->turns.count)
        forget(s, s->turns.items[0]);
    while (s->peers.count)
        forget_peer(s, 0);
    vec_free(&s->turns);
    vec_free(&s->peers);
    free(s);
}

bool sender_has_link(const side *self, uint64_t link)
{
    const sender *s = (const sender *)self;
    for (size_t i = 0; i < s->peers.count; i++)
        if (s->peers.items[i]->link == link)
            return true;
    return false;
}

side *sender_create(station *st)
{
    sender *s = xmalloc(sizeof *s);
    *s = (sender){.side = {sender_free, on_command, on_message, on_moved, on_lost, advance}, .st = st};
    return &s->side;
}
