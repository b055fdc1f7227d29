/* Transfers that keep the contract of transfer.h and no more: they are slow, they fail, and they go on
 * writing pages after a cancellation until their event. A role's `transfer` is only its sim_worker. */
#include "tests/simulation/world.h"

typedef struct transfer_end {
    uint64_t id;
    sim_worker *owner, *peer; /* a receiver has no peer */
    bool open, cancelled, moving, complete;
    VEC(int32_t) pages;
    size_t n_moved;
    buf record;
} transfer_end;

static transfer_end *open_end(sim_worker *owner, sim_worker *peer, uint64_t id)
{
    idmap *ends = peer ? &owner->sending : &owner->receiving;
    assert_null(idmap_get(ends, id));
    transfer_end *end = xmalloc(sizeof *end);
    *end = (transfer_end){.id = id, .owner = owner, .peer = peer, .open = true};
    idmap_put(ends, id, end);
    vec_push(&world.transfer_ends, end);
    return end;
}

static void close_end(transfer_end *end, transfer_outcome outcome, const buf *record)
{
    if (!end || !end->open || !end->owner->alive)
        return;
    end->open = false;
    idmap_remove(end->peer ? &end->owner->sending : &end->owner->receiving, end->id);
    transfer_event event = {.id = end->id, .outcome = outcome, .cause = {"the transfer broke"}};
    if (record) {
        event.record = xmemdup(record->data ? record->data : "", record->length);
        event.record_bytes = record->length;
    }
    vec_push(&end->owner->ended, event);
    after(0, worker_wake, end->owner);
}

static void move_page(transfer_end *from, transfer_end *to)
{
    assert_true(to->n_moved < to->pages.count);
    to->owner->model.pages[to->pages.items[to->n_moved++]] =
        from->owner->model.pages[from->pages.items[from->n_moved++]];
    seen.late_pages += to->cancelled;
}

static void advance(void *context)
{
    transfer_end *from = context;
    from->moving = false;
    if (!from->open || !from->owner->alive)
        return;
    transfer_end *to = from->peer->alive ? idmap_get(&from->peer->receiving, from->id) : NULL;
    bool stalled = is_frozen(from->owner) || is_frozen(from->peer);
    if (!to || to->n_moved != from->n_moved || storm_strikes(stalled ? 20 : 60)) {
        close_end(from, TRANSFER_FAILED, NULL);
        close_end(below(2) ? to : NULL, TRANSFER_FAILED, NULL);
    } else if (stalled || from->n_moved < from->pages.count) {
        if (!stalled)
            move_page(from, to);
        from->moving = true;
        after(stalled ? 200 : below(12), advance, from);
    } else if (from->complete) {
        assert_int_equal(to->n_moved, to->pages.count);
        seen.handoffs++;
        close_end(to, TRANSFER_DONE, &from->record);
        close_end(from, storm_strikes(30) ? TRANSFER_FAILED : TRANSFER_DONE, NULL);
    }
}

static void expect(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages, int n_sliding)
{
    CHECK(n_sliding >= 0 && n_sliding <= n_pages);
    transfer_end *end = open_end((sim_worker *)t, NULL, id);
    vec_append(&end->pages, pages, n_pages);
}

static void begin(owner_transfer *t, uint64_t id, uint64_t peer, const void *address, size_t address_length)
{
    (void)address, (void)address_length;
    const transfer_end *end = open_end((sim_worker *)t, world.workers.items[peer - 1], id);
    assert_string_equal(end->owner->layout, end->peer->layout);
}

static void send_pages(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages)
{
    transfer_end *end = idmap_get(&((sim_worker *)t)->sending, id);
    if (!end)
        return;
    vec_append(&end->pages, pages, n_pages);
    if (!end->moving)
        after(below(12), advance, end);
    end->moving = true;
}

static void send_last(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages, int n_sliding,
                      const void *record, size_t record_bytes)
{
    CHECK(n_sliding >= 0 && n_sliding <= n_pages);
    transfer_end *end = idmap_get(&((sim_worker *)t)->sending, id);
    if (!end)
        return;
    buf_append(&end->record, record, record_bytes);
    end->complete = true;
    send_pages(t, id, pages, n_pages);
}

static void finish_cancelling(void *context)
{
    close_end(context, TRANSFER_CANCELLED, NULL);
}

static void cancel(owner_transfer *t, uint64_t id)
{
    const sim_worker *w = (sim_worker *)t;
    transfer_end *end = idmap_get(&w->sending, id);
    if (!end && !(end = idmap_get(&w->receiving, id)))
        return;
    end->cancelled = true;
    after(below(60), finish_cancelling, end);
}

void transfers_attach(sim_worker *w, role_io *io)
{
    io->transfers = (owner_transfer *)w;
    io->expect = expect;
    io->begin = begin;
    io->send_pages = send_pages;
    io->send_last = send_last;
    io->cancel = cancel;
}

void transfers_free(void)
{
    for (size_t i = 0; i < world.transfer_ends.count; i++) {
        transfer_end *end = world.transfer_ends.items[i];
        vec_free(&end->pages);
        buf_free(&end->record);
        free(end);
    }
    vec_free(&world.transfer_ends);
}
