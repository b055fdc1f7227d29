#include "group/owner_transfer.h"

#include <semaphore.h>

#include "base/buf.h"

/* The pages, or the address, follow it. */
typedef struct {
    enum { ORDER_EXPECT, ORDER_BEGIN, ORDER_SEND, ORDER_SEND_LAST, ORDER_CANCEL } kind;
    int n_sliding;
    uint64_t id, peer;
} order;

/* A transfer that has ended in some ranks. */
typedef struct {
    transfer_event event;
    int n_reports;
} ending;

struct owner_transfer {
    courier *courier;
    int n_ranks, order_topic, event_topic, heard_topic;
    transfer *_Atomic endpoint;
    double whole_per_own; /* bytes of a page */
    buf address;
    sem_t heard;
    VEC(ending) endings;
};

static void take_order(void *context, int from, const void *message, size_t bytes)
{
    owner_transfer *t = context;
    const order *o = message;
    const void *rest = o + 1;
    int n_pages = (int)((bytes - sizeof *o) / sizeof(int32_t));
    switch (o->kind) {
    case ORDER_EXPECT:
        transfer_expect(t->endpoint, o->id, rest, n_pages, o->n_sliding);
        courier_send(t->courier, t->heard_topic, from, NULL, 0);
        break;
    case ORDER_BEGIN:
        transfer_begin(t->endpoint, o->id, o->peer, rest, bytes - sizeof *o);
        break;
    case ORDER_SEND:
        transfer_send(t->endpoint, o->id, rest, n_pages);
        break;
    case ORDER_SEND_LAST:
        transfer_send_last(t->endpoint, o->id, rest, n_pages, o->n_sliding, NULL, 0);
        break;
    case ORDER_CANCEL:
        transfer_cancel(t->endpoint, o->id);
        break;
    }
}

static void order_followers(const owner_transfer *t, order o, const void *rest, size_t rest_bytes)
{
    if (t->n_ranks == 1)
        return;
    buf message = {0};
    buf_append(&message, &o, sizeof o);
    buf_append(&message, rest, rest_bytes);
    for (int rank = 1; rank < t->n_ranks; rank++)
        courier_send(t->courier, t->order_topic, rank, message.data, message.length);
    buf_free(&message);
}

/* Records go from leader to leader, so one that reached a follower is not the protocol's. */
static void pass_event_on(void *context, transfer_event event)
{
    owner_transfer *t = context;
    free(event.record);
    event.record = NULL;
    courier_send(t->courier, t->event_topic, 0, &event, sizeof event);
}

static void take_event(void *context, int from, const void *event, size_t bytes)
{
    (void)from;
    CHECK(bytes == sizeof(transfer_event));
    mailbox_post(transfer_events(((owner_transfer *)context)->endpoint), event);
}

static void take_heard(void *context, int from, const void *message, size_t bytes)
{
    (void)from, (void)message, (void)bytes;
    sem_post(&((owner_transfer *)context)->heard);
}

static void gather_addresses(owner_transfer *t)
{
    ranks *r = courier_ranks(t->courier);
    size_t lengths[RANK_LIMIT] = {0}, longest = 0;
    const void *own = transfer_address(t->endpoint, &lengths[ranks_own(r)]);
    ranks_pool(r, RANK_STEPS, lengths, sizeof *lengths);
    for (int rank = 0; rank < t->n_ranks; rank++)
        longest = lengths[rank] > longest ? lengths[rank] : longest;
    char *all = xcalloc(t->n_ranks, longest);
    memcpy(all + ranks_own(r) * longest, own, lengths[ranks_own(r)]);
    ranks_pool(r, RANK_STEPS, all, longest);
    for (int rank = 0; rank < t->n_ranks; rank++)
        buf_append(&t->address, all + rank * longest, lengths[rank]);
    free(all);
}

owner_transfer *owner_transfer_open(courier *c, transfer_config config, error *err)
{
    owner_transfer *t = xmalloc(sizeof *t);
    *t = (owner_transfer){.courier = c,
                          .n_ranks = ranks_count(courier_ranks(c)),
                          .whole_per_own = (double)row_split_whole_piece(&config.split, &config.store) /
                                           (double)config.store.layer_page_bytes};
    sem_init(&t->heard, 0, 0);
    config.rank = ranks_own(courier_ranks(c));
    config.n_ranks = t->n_ranks;
    config.report = config.rank ? pass_event_on : NULL;
    config.report_context = t;
    t->order_topic = courier_listen(c, take_order, t);
    t->event_topic = courier_listen(c, take_event, t);
    t->heard_topic = courier_listen(c, take_heard, t);
    transfer *endpoint = transfer_open(&config, err);
    t->endpoint = endpoint;
    if (!endpoint) {
        owner_transfer_close(t);
        return NULL;
    }
    gather_addresses(t);
    return t;
}

void owner_transfer_close(owner_transfer *t)
{
    if (!t)
        return;
    transfer_close(t->endpoint);
    for (size_t i = 0; i < t->endings.count; i++)
        free(t->endings.items[i].event.record);
    vec_free(&t->endings);
    buf_free(&t->address);
    sem_destroy(&t->heard);
    free(t);
}

const void *owner_transfer_address(const owner_transfer *t, size_t *length)
{
    *length = t->address.length;
    return t->address.data;
}

const char *owner_transfer_describe(const owner_transfer *t)
{
    return transfer_describe(t->endpoint);
}

transfer_totals owner_transfer_totals(const owner_transfer *t)
{
    transfer_totals totals = transfer_get_totals(t->endpoint);
    totals.bytes = (uint64_t)((double)totals.bytes * t->whole_per_own);
    return totals;
}

int owner_transfer_fd(const owner_transfer *t)
{
    return mailbox_fd(transfer_events(t->endpoint));
}

static ending *find_ending(owner_transfer *t, uint64_t id)
{
    for (size_t i = 0; i < t->endings.count; i++)
        if (t->endings.items[i].event.id == id)
            return &t->endings.items[i];
    vec_push(&t->endings, (ending){.event = {.id = id, .outcome = TRANSFER_DONE}});
    return &t->endings.items[t->endings.count - 1];
}

/* The first rank that does not succeed gives the outcome. The others may never hear from their peers. */
static void add_report(owner_transfer *t, ending *e, const transfer_event *report)
{
    e->n_reports++;
    if (report->record) {
        e->event.record = report->record;
        e->event.record_bytes = report->record_bytes;
    }
    if (report->outcome == TRANSFER_DONE || e->event.outcome != TRANSFER_DONE)
        return;
    e->event.outcome = report->outcome;
    e->event.cause = report->cause;
    if (e->n_reports < t->n_ranks)
        owner_transfer_cancel(t, report->id);
}

bool owner_transfer_take(owner_transfer *t, transfer_event *event)
{
    for (transfer_event report; mailbox_take(transfer_events(t->endpoint), &report);) {
        ending *e = find_ending(t, report.id);
        add_report(t, e, &report);
        if (e->n_reports < t->n_ranks)
            continue;
        *event = e->event;
        *e = t->endings.items[--t->endings.count];
        return true;
    }
    return false;
}

void owner_transfer_expect(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages, int n_sliding)
{
    order_followers(t, (order){.kind = ORDER_EXPECT, .id = id, .n_sliding = n_sliding}, pages,
                    n_pages * sizeof *pages);
    transfer_expect(t->endpoint, id, pages, n_pages, n_sliding);
    for (int n_heard = 1; n_heard < t->n_ranks;)
        n_heard += sem_wait(&t->heard) == 0;
}

void owner_transfer_begin(owner_transfer *t, uint64_t id, uint64_t peer, const void *address,
                          size_t address_length)
{
    order_followers(t, (order){.kind = ORDER_BEGIN, .id = id, .peer = peer}, address, address_length);
    transfer_begin(t->endpoint, id, peer, address, address_length);
}

void owner_transfer_send(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages)
{
    order_followers(t, (order){.kind = ORDER_SEND, .id = id}, pages, n_pages * sizeof *pages);
    transfer_send(t->endpoint, id, pages, n_pages);
}

void owner_transfer_send_last(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages,
                              int n_sliding, const void *record, size_t record_bytes)
{
    order_followers(t, (order){.kind = ORDER_SEND_LAST, .id = id, .n_sliding = n_sliding}, pages,
                    n_pages * sizeof *pages);
    transfer_send_last(t->endpoint, id, pages, n_pages, n_sliding, record, record_bytes);
}

void owner_transfer_cancel(owner_transfer *t, uint64_t id)
{
    order_followers(t, (order){.kind = ORDER_CANCEL, .id = id}, NULL, 0);
    transfer_cancel(t->endpoint, id);
}
