/* The borrower's side of loans. It expects each transfer before it asks for it. */
#include "base/macros.h"
#include "base/random.h"
#include "schedule/peers_state.h"

typedef struct borrowing {
    uint64_t id, lender;
    uint32_t link;
    int64_t deadline_ms;
    bool is_cancelled;
    digest_vec keys;
} borrowing;

typedef struct {
    role *role;
    uint32_t link;
    peer_offer offer;
} terms;

static void ask(const terms *t, const digest *keys, const int32_t *pages, int count)
{
    peers *p = &t->role->peers;
    const role_io *io = &t->role->setup.io;
    borrowing *b = xmalloc(sizeof *b);
    *b = (borrowing){.id = random_at(random_mix(p->own_id), p->n_minted++),
                     .lender = t->offer.lender,
                     .link = t->link,
                     .deadline_ms = p->now_ms + t->offer.patience_ms};
    vec_append(&b->keys, keys, count);
    vec_push(&p->borrowings, b);
    io->expect(io->transfers, b->id, pages, count, 0);
    Wire__Loan body = WIRE__LOAN__INIT;
    body.id = b->id;
    body.peer = b->lender;
    body.keys = (ProtobufCBinaryData){count * sizeof *keys, (uint8_t *)b->keys.items};
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.body_case = WIRE__TO_ROUTER__BODY_LOAN;
    message.loan = &body;
    io->send(io->links, b->link, &message);
}

static void bring(void *context, const digest *keys, const int32_t *pages, int count)
{
    const terms *t = context;
    int n_each = peers_loan_pages(t->role);
    for (int first = 0; first < count; first += n_each)
        ask(t, keys + first, pages + first, MIN(n_each, count - first));
}

fetch *borrowing_begin(role *r, const digest_vec *keys, uint32_t link, peer_offer offer)
{
    terms t = {.role = r, .link = link, .offer = offer};
    return fetch_begin(r->setup.tiers, keys, TIER_HOST, &(fetch_peer){.context = &t, .bring = bring});
}

static void report(const role *r, const borrowing *b, const char *failure)
{
    Wire__LoanEnded body = WIRE__LOAN_ENDED__INIT;
    body.lender = b->lender;
    body.failure = (char *)failure;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.body_case = WIRE__TO_ROUTER__BODY_LOAN_ENDED;
    message.loan_ended = &body;
    r->setup.io.send(r->setup.io.links, b->link, &message);
}

/* Its pages stay reserved until the transfer lets go of them. */
static void cancel(const role *r, borrowing *b)
{
    if (!b->is_cancelled)
        r->setup.io.cancel(r->setup.io.transfers, b->id);
    b->is_cancelled = true;
}

void borrowing_on_refused(role *r, const Wire__LoanRefused *refused)
{
    for (size_t i = 0; i < r->peers.borrowings.count; i++) {
        borrowing *b = r->peers.borrowings.items[i];
        if (b->lender == refused->peer && (!refused->id || b->id == refused->id))
            cancel(r, b);
    }
}

void borrowing_on_router_lost(role *r, uint32_t link)
{
    for (size_t i = 0; i < r->peers.borrowings.count; i++)
        if (r->peers.borrowings.items[i]->link == link)
            cancel(r, r->peers.borrowings.items[i]);
}

void borrowing_tend(role *r)
{
    for (size_t i = 0; i < r->peers.borrowings.count; i++) {
        borrowing *b = r->peers.borrowings.items[i];
        bool is_late = r->peers.now_ms >= b->deadline_ms;
        if (is_late && !b->is_cancelled)
            report(r, b, "they did not come in time");
        if (is_late || (r->draining && !r->requests.ranked.count))
            cancel(r, b);
    }
}

static size_t index_of(const role *r, uint64_t id)
{
    size_t i = 0;
    while (i < r->peers.borrowings.count && r->peers.borrowings.items[i]->id != id)
        i++;
    return i;
}

bool borrowing_has_id(const role *r, uint64_t id)
{
    return index_of(r, id) < r->peers.borrowings.count;
}

static void end(role *r, size_t index, bool is_whole)
{
    borrowing *b = r->peers.borrowings.items[index];
    vec_remove(&r->peers.borrowings, index);
    *(is_whole ? &r->peers.totals.n_borrowed : &r->peers.totals.n_missed) += b->keys.count;
    for (size_t i = 0; i < b->keys.count; i++)
        fetch_on_arrival(r->setup.tiers, &b->keys.items[i], is_whole);
    vec_free(&b->keys);
    free(b);
}

bool borrowing_on_transfer(role *r, const transfer_event *event)
{
    size_t index = index_of(r, event->id);
    if (index == r->peers.borrowings.count)
        return false;
    bool is_whole = event->outcome == TRANSFER_DONE;
    if (!r->peers.borrowings.items[index]->is_cancelled)
        report(r, r->peers.borrowings.items[index], is_whole ? "" : event->cause.message);
    end(r, index, is_whole);
    return true;
}

void borrowing_free(role *r)
{
    while (r->peers.borrowings.count)
        end(r, r->peers.borrowings.count - 1, false);
    vec_free(&r->peers.borrowings);
}
