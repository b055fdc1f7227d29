/* The lender's side of loans. One waits for room in the pool only while others of its own take that room, so
 * two workers never wait for each other. */
#include "schedule/peers_state.h"

enum { MAX_LENDINGS = 1024 };

typedef struct lending {
    uint64_t id, borrower;
    uint32_t link;
    void *address;
    size_t address_length;
    digest_vec keys;
    fetch *fetch;   /* while its pages are brought into the pool */
    page_vec pages; /* while they are sent */
} lending;

static void refuse(const role *r, uint64_t id, uint64_t borrower, uint32_t link)
{
    Wire__LoanRefused body = WIRE__LOAN_REFUSED__INIT;
    body.id = id;
    body.peer = borrower;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.body_case = WIRE__TO_ROUTER__BODY_LOAN_REFUSED;
    message.loan_refused = &body;
    r->setup.io.send(r->setup.io.links, link, &message);
}

static size_t index_of(const role *r, uint64_t id)
{
    size_t i = 0;
    while (i < r->peers.lendings.count && r->peers.lendings.items[i]->id != id)
        i++;
    return i;
}

void lending_on_loan(role *r, const Wire__Loan *asked, uint32_t link)
{
    peers *p = &r->peers;
    if (index_of(r, asked->id) < p->lendings.count || borrowing_has_id(r, asked->id) ||
        roster_find(&r->requests, asked->id))
        return; /* a repeated message */
    digest_vec keys = peers_read_keys(asked->keys, MAX_LOAN_PAGES);
    if (!keys.count || keys.count * sizeof(digest) != asked->keys.len || p->lendings.count == MAX_LENDINGS ||
        p->bequest == BEQUEST_SETTLED) {
        refuse(r, asked->id, asked->peer, link);
        vec_free(&keys);
        return;
    }
    lending *l = xmalloc(sizeof *l);
    *l = (lending){.id = asked->id,
                   .borrower = asked->peer,
                   .link = link,
                   .address = xmemdup(asked->transfer_address.data, asked->transfer_address.len),
                   .address_length = asked->transfer_address.len,
                   .keys = keys};
    vec_push(&p->lendings, l);
}

static void end(role *r, size_t index)
{
    lending *l = r->peers.lendings.items[index];
    vec_remove(&r->peers.lendings, index);
    fetch_end(l->fetch);
    page_pool_release_all(r->setup.pool, &l->pages);
    vec_free(&l->pages);
    vec_free(&l->keys);
    free(l->address);
    free(l);
}

static bool has_all(const role *r, const lending *l, cache_tier farthest)
{
    for (size_t i = 0; i < l->keys.count; i++)
        if (tiers_locate(r->setup.tiers, &l->keys.items[i]) > farthest)
            return false;
    return true;
}

static void send_pages(const role *r, lending *l)
{
    const role_io *io = &r->setup.io;
    for (size_t i = 0; i < l->keys.count; i++)
        vec_push(&l->pages, page_pool_find(r->setup.pool, &l->keys.items[i]));
    fetch_end(l->fetch);
    l->fetch = NULL;
    io->begin(io->transfers, l->id, l->borrower, l->address, l->address_length);
    io->send_last(io->transfers, l->id, l->pages.items, (int)l->pages.count, 0, NULL, 0);
}

/* False if it has to be refused. */
static bool advance(const role *r, lending *l, bool may_wait)
{
    if (l->pages.count)
        return true;
    if (!l->fetch) {
        if (!has_all(r, l, TIER_HOST))
            return false;
        if (!peers_have_room(r, &l->keys))
            return may_wait;
        l->fetch = fetch_begin(r->setup.tiers, &l->keys, TIER_HOST, &(fetch_peer){0});
    }
    if (!fetch_is_done(l->fetch))
        return true;
    if (!has_all(r, l, TIER_POOL))
        return false;
    send_pages(r, l);
    return true;
}

void lending_tend(role *r)
{
    for (size_t i = 0; i < r->peers.lendings.count;) {
        lending *l = r->peers.lendings.items[i];
        if (advance(r, l, i > 0)) {
            i++;
        } else {
            refuse(r, l->id, l->borrower, l->link);
            end(r, i);
        }
    }
}

bool lending_on_transfer(role *r, const transfer_event *event)
{
    size_t index = index_of(r, event->id);
    if (index == r->peers.lendings.count)
        return false;
    const lending *l = r->peers.lendings.items[index];
    if (event->outcome == TRANSFER_DONE)
        r->peers.totals.n_lent += l->keys.count;
    end(r, index);
    return true;
}

void lending_free(role *r)
{
    while (r->peers.lendings.count)
        end(r, r->peers.lendings.count - 1);
    vec_free(&r->peers.lendings);
}
