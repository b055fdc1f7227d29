/* The receiving side. It checks a header before it takes the payload, and the payload before it scatters. */
#include <inttypes.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/vec.h"
#include "transfer/station.h"

/* One leg of a transfer. There is only one until the first sender tells how its owner is sharded. */
typedef struct {
    uint64_t id;
    uint64_t link; /* 0 until its sender begins */
    shard from;
    leg leg;
    int32_t *pages;
    size_t n_listed, n_sliding;
    size_t n_pages, n_announced; /* on the wire */
    int n_awaited;               /* payloads that were announced and are not yet stored */
    bool has_end, probed;
    void *record;
    size_t record_bytes;
    int64_t heard_ms;
} incoming;

/* A checked header whose payload waits at the sender for a parcel. Each names new pages of an expected
 * transfer, or its record, which bounds their number. */
typedef struct {
    incoming *owner;
    wire_header header;
    void *offer;
    size_t bytes;
} announcement;

typedef struct {
    side side;
    station *st;
    VEC(incoming *) expected;
    VEC(announcement) waiting; /* oldest first */
} receiver;

static incoming *find(const receiver *r, uint64_t id)
{
    for (size_t i = 0; i < r->expected.count; i++) {
        if (r->expected.items[i]->id == id)
            return r->expected.items[i];
    }
    return NULL;
}

static void forget(receiver *r, incoming *in)
{
    for (size_t i = r->waiting.count; i-- > 0;) {
        if (r->waiting.items[i].owner == in) {
            r->st->carrier->decline(r->st->carrier, r->waiting.items[i].offer);
            vec_remove(&r->waiting, i);
        }
    }
    size_t index = 0;
    while (r->expected.items[index] != in)
        index++;
    vec_remove(&r->expected, index);
    staging_disown(r->st->staging, in);
    free(in->pages);
    free(in->record);
    free(in);
}

/* Ends its legs at both ends; a NULL `cause` cancels. */
static void refuse(receiver *r, uint64_t id, const error *cause)
{
    for (incoming *in; (in = find(r, id)); forget(r, in))
        if (in->link)
            station_abort(r->st, in->link, id, cause ? cause->message : "cancelled");
    station_report(r->st, id, cause);
}

static void finish_if_whole(receiver *r, incoming *in)
{
    if (!in->has_end || in->n_awaited)
        return;
    station_send(r->st, in->link,
                 (wire_header){.kind = WIRE_STORED, .is_state = in->leg.is_state, .id = in->id}, NULL);
    transfer_event event = {
        .id = in->id, .outcome = TRANSFER_DONE, .record = in->record, .record_bytes = in->record_bytes};
    in->record = NULL;
    forget(r, in);
    incoming *unfinished = find(r, event.id);
    if (!unfinished) {
        station_post(r->st, event);
    } else if (event.record) {
        free(unfinished->record);
        unfinished->record = event.record;
        unfinished->record_bytes = event.record_bytes;
    }
}

static incoming *add_leg(receiver *r, uint64_t id, const int32_t *pages, size_t n_pages, size_t n_sliding)
{
    incoming *in = xmalloc(sizeof *in);
    *in = (incoming){.id = id,
                     .pages = xmemdup(pages, n_pages * sizeof *pages),
                     .n_listed = n_pages,
                     .n_sliding = n_sliding};
    vec_push(&r->expected, in);
    return in;
}

static void on_command(side *self, const command *c)
{
    receiver *r = (receiver *)self;
    incoming *in = find(r, c->id);
    if (c->kind == COMMAND_CANCEL) {
        if (in)
            refuse(r, c->id, NULL);
    } else if (in) {
        error err;
        error_set(&err, "transfer %" PRIx64 " was expected twice", c->id);
        refuse(r, c->id, &err);
        station_report(r->st, c->id, &err);
    } else {
        add_leg(r, c->id, c->pages, c->n_pages, c->n_sliding);
    }
}

static bool shards_equal(shard a, shard b)
{
    return a.index == b.index && a.count == b.count;
}

static bool is_begun_by(const incoming *in, const wire_header *h)
{
    return !in->link && h->kind == WIRE_BEGIN &&
           (!in->from.count ||
            (in->leg.is_state == h->is_state && shards_equal(in->from, share_part(h->from, h->is_state))));
}

/* The leg that a message belongs to, or that it begins. */
static incoming *find_leg(const receiver *r, const wire_header *h, uint64_t link)
{
    for (size_t i = 0; i < r->expected.count; i++) {
        incoming *in = r->expected.items[i];
        bool goes_on = in->link == link && (h->kind == WIRE_ABORT || in->leg.is_state == h->is_state);
        if (in->id == h->id && (goes_on || is_begun_by(in, h)))
            return in;
    }
    return NULL;
}

static void add_other_legs(receiver *r, const incoming *first, const wire_header *h, bool is_state)
{
    shard named = share_part(h->from, is_state);
    for (shard other = {.count = named.count}; other.index < other.count; other.index++) {
        if ((is_state == first->leg.is_state && other.index == named.index) ||
            !shards_overlap(other, share_part(h->to, is_state)))
            continue;
        incoming *in = add_leg(r, first->id, first->pages, first->n_listed, first->n_sliding);
        in->from = other;
        in->leg.is_state = is_state;
    }
}

static bool begin_leg(receiver *r, incoming *in, const wire_header *h, error *err)
{
    rank_share own = r->st->pages.own;
    if (!shards_equal(h->to.rows, own.rows) || !shards_equal(h->to.state, own.state))
        return FAIL(err, "it was sent another rank's share");
    if (!h->from.rows.count || !h->from.state.count ||
        MAX(h->from.rows.count, h->from.state.count) > MAX_SHARDS)
        return FAIL(err, "the sender's share is malformed");
    if (!station_leg(r->st, h->from, true, h->is_state, &in->leg, err))
        return false;
    if (!leg_close_list(&in->leg, in->n_listed, in->n_sliding))
        return FAIL(err, "the expected pages are too few to hold a state or a window");
    for (int is_state = 0; is_state <= state_has_own_legs(h->from, own) && !in->from.count; is_state++)
        add_other_legs(r, in, h, is_state);
    in->from = share_part(h->from, h->is_state);
    in->n_pages = leg_count_pages(&in->leg, in->n_listed);
    return true;
}

static bool check_pages(const station *st, const incoming *in, const wire_header *h, size_t bytes, error *err)
{
    size_t most = station_pages_per_message(st, &in->leg), due_bytes = h->n_pages * in->leg.page_bytes;
    if (h->n_pages > in->n_pages - in->n_announced)
        return FAIL(err, "more pages came than the %zu expected", in->n_pages);
    if (!h->n_pages || h->n_pages > most)
        return FAIL(err, "a message has %" PRIu32 " pages, not 1 to %zu", h->n_pages, most);
    return bytes == due_bytes || FAIL(err, "a message has a length of %zu bytes, not %zu", bytes, due_bytes);
}

static bool check_end(const incoming *in, const wire_header *h, size_t bytes, error *err)
{
    if (in->n_announced != in->n_pages || h->n_pages)
        return FAIL(err, "it ended after %zu of %zu pages", in->n_announced, in->n_pages);
    if (bytes > TRANSFER_MAX_RECORD_BYTES)
        return FAIL(err, "a record of %zu bytes is over the limit of %d", bytes, TRANSFER_MAX_RECORD_BYTES);
    if (!bytes && h->checksum != record_checksum(NULL, 0))
        return FAIL(err, "the record is missing");
    return true;
}

static bool check_message(const station *st, const incoming *in, const wire_header *h, size_t bytes,
                          error *err)
{
    if (h->kind == WIRE_ABORT)
        return FAIL(err, "the sender gave up: %s", h->reason);
    if (memcmp(&h->layout, &st->config.layout, sizeof h->layout) != 0)
        return FAIL(err, "the two workers' KV layouts differ");
    if ((h->kind == WIRE_BEGIN || h->kind == WIRE_ALIVE) && !bytes)
        return true;
    if ((h->kind != WIRE_PAGES && h->kind != WIRE_END) || in->has_end)
        return FAIL(err, "an unexpected message of kind %d came from the sender", h->kind);
    if (h->first_page != in->n_announced)
        return FAIL(err, "a message is out of order: it starts at page %" PRIu32 ", not %zu", h->first_page,
                    in->n_announced);
    return h->kind == WIRE_PAGES ? check_pages(st, in, h, bytes, err) : check_end(in, h, bytes, err);
}

/* Returns whether it kept the offer. */
static bool take_message(receiver *r, const wire_header *header, const carrier_event *event)
{
    incoming *in = find_leg(r, header, event->link);
    if (!in) {
        if (header->kind != WIRE_ABORT)
            station_abort(r->st, event->link, header->id, "it does not expect this transfer");
        return false;
    }
    bool begins = !in->link;
    in->link = event->link;
    error err;
    if (!check_message(r->st, in, header, event->offer_bytes, &err) ||
        (begins && !begin_leg(r, in, header, &err))) {
        refuse(r, in->id, &err);
        return false;
    }
    /* A sender that answers probes still has to deliver what it announced. */
    if (!in->n_awaited)
        in->heard_ms = clock_ms();
    in->probed = false;
    in->n_announced += header->kind == WIRE_PAGES ? header->n_pages : 0;
    in->has_end |= header->kind == WIRE_END;
    if (event->offer) {
        vec_push(&r->waiting, (announcement){in, *header, event->offer, event->offer_bytes});
        in->n_awaited++;
    }
    finish_if_whole(r, in);
    return true;
}

static void on_message(side *self, const wire_header *header, const carrier_event *event)
{
    receiver *r = (receiver *)self;
    if (!take_message(r, header, event) && event->offer)
        r->st->carrier->decline(r->st->carrier, event->offer);
}

static bool verify_pages(backend *b, const parcel *p, error *err)
{
    uint64_t checksum;
    if (!b->checksum(b, p->payload.data, p->payload.bytes, &checksum, err))
        return false;
    return checksum == p->header.checksum ||
           FAIL(err, "wrong checksum in the message that starts at page %" PRIu32, p->header.first_page);
}

static bool store_pages(station *st, const incoming *in, const parcel *p, error *err)
{
    backend *b = st->config.backend;
    leg_message m = {.listed = in->pages,
                     .n_listed = in->n_listed,
                     .first = p->header.first_page,
                     .count = (int)p->header.n_pages,
                     .staging = p->payload.data};
    if (!verify_pages(b, p, err) || !station_scatter(st, &in->leg, &m, err))
        return false;
    /* Should a peer that the carrier took for dead write after all, during the scatter, this shows it. */
    return !st->payload_was_lost || verify_pages(b, p, err);
}

static bool store_record(incoming *in, parcel *p, error *err)
{
    if (record_checksum(p->payload.data, p->payload.bytes) != p->header.checksum)
        return FAIL(err, "wrong checksum in the record");
    free(in->record);
    in->record = p->payload.data;
    in->record_bytes = p->payload.bytes;
    p->payload.data = NULL;
    return true;
}

static void on_moved(side *self, parcel *p, const char *failure)
{
    receiver *r = (receiver *)self;
    incoming *in = p->owner;
    error err;
    if (failure)
        error_set(&err, "lost the sender: %s", failure);
    if (failure || !(p->is_record ? store_record(in, p, &err) : store_pages(r->st, in, p, &err))) {
        refuse(r, in->id, &err);
        return;
    }
    in->n_awaited--;
    in->heard_ms = clock_ms();
    finish_if_whole(r, in);
}

static void on_lost(side *self, uint64_t link, const char *failure)
{
    receiver *r = (receiver *)self;
    error err;
    error_set(&err, "lost the sender: %s", failure);
    for (size_t i = r->expected.count; i-- > 0;) {
        if (i < r->expected.count && r->expected.items[i]->link == link)
            refuse(r, r->expected.items[i]->id, &err);
    }
}

static void accept_waiting(receiver *r)
{
    for (size_t i = 0; i < r->waiting.count;) {
        const announcement *a = &r->waiting.items[i];
        parcel_kind pages = a->header.on_device ? PARCEL_PAGES : PARCEL_HOST_PAGES;
        parcel *p = staging_take(r->st->staging, a->owner->link, a->bytes,
                                 a->header.kind == WIRE_END ? PARCEL_RECORD : pages, true, a->owner);
        if (!p) {
            i++;
            continue;
        }
        p->header = a->header;
        r->st->carrier->accept(r->st->carrier, a->offer, &p->payload);
        vec_remove(&r->waiting, i);
    }
}

/* A sender may compute for any time between messages, so silence is met with a probe, which a frozen one
 * cannot answer. Returns when to look again. */
static int64_t watch_sender(receiver *r, incoming *in, int64_t now_ms)
{
    int stall_ms = r->st->config.stall_ms;
    if (!in->link)
        return INT64_MAX;
    if (now_ms >= in->heard_ms + stall_ms) {
        error err;
        error_set(&err, "stalled: nothing came from the sender for %d ms", stall_ms);
        refuse(r, in->id, &err);
        return now_ms;
    }
    if (!in->probed && !in->n_awaited) {
        if (now_ms < in->heard_ms + stall_ms / 4)
            return in->heard_ms + stall_ms / 4;
        station_send(r->st, in->link,
                     (wire_header){.kind = WIRE_PROBE, .is_state = in->leg.is_state, .id = in->id}, NULL);
        in->probed = true;
    }
    return in->heard_ms + stall_ms;
}

static int64_t advance(side *self, int64_t now_ms)
{
    receiver *r = (receiver *)self;
    int64_t next_ms = INT64_MAX;
    for (size_t i = 0; i < r->expected.count; i++) {
        int64_t due_ms = watch_sender(r, r->expected.items[i], now_ms);
        next_ms = MIN(next_ms, due_ms);
    }
    accept_waiting(r);
    return r->waiting.count ? MIN(next_ms, staging_retry_ms(r->st->staging, now_ms)) : next_ms;
}

static void receiver_free(side *self)
{
    receiver *r = (receiver *)self;
    while (r->expected.count)
        forget(r, r->expected.items[0]);
    vec_free(&r->expected);
    vec_free(&r->waiting);
    free(r);
}

side *receiver_create(station *st)
{
    receiver *r = xmalloc(sizeof *r);
    *r = (receiver){.side = {receiver_free, on_command, on_message, on_moved, on_lost, advance}, .st = st};
    return &r->side;
}
