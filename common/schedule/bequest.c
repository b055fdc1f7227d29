/* Both sides of handing on a cache. The heir borrows a little at a time, so that its requests keep their
 * pages and the most used ones have come if time runs out. */
#include "base/idmap.h"
#include "base/macros.h"
#include "kv/page_key.h"
#include "schedule/peers_state.h"

enum { MAX_BEQUEST_PAGES = 1 << 15, LOANS_AT_ONCE = 2, MAX_INHERITANCES = 64 };

typedef struct inheritance {
    uint64_t testator;
    uint32_t link;
    int64_t end_ms; /* 0 until it has begun */
    digest_vec keys;
    size_t n_asked;
    fetch *fetch;
} inheritance;

static void send_bequest(const role *r, uint32_t link, uint64_t testator, const digest_vec *keys)
{
    Wire__Bequest body = WIRE__BEQUEST__INIT;
    body.testator = testator;
    body.heir_left = r->draining && !keys->count;
    body.keys = (ProtobufCBinaryData){keys->count * sizeof(digest), (uint8_t *)keys->items};
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.body_case = WIRE__TO_ROUTER__BODY_BEQUEST;
    message.bequest = &body;
    r->setup.io.send(r->setup.io.links, link, &message);
}

static bool move_key(idmap *from, digest key, digest_vec *to)
{
    if (!idmap_remove(from, page_key_short(&key)))
        return false;
    vec_push(to, key);
    return true;
}

/* A page is followed by its snapshot and its part of a window, however seldom those were used. Wherever the
 * heir stops, what it has then gives hits. */
static void list_bequest(const page_pool *pool, digest_vec *keys)
{
    digest_vec ranked = {0};
    idmap unlisted = {0};
    page_pool_list_most_used(pool, &ranked);
    for (size_t i = 0; i < ranked.count; i++)
        idmap_put(&unlisted, page_key_short(&ranked.items[i]), &ranked.items[i]);
    for (size_t i = 0; i < ranked.count && keys->count < MAX_BEQUEST_PAGES; i++) {
        const digest *key = &ranked.items[i];
        if (!move_key(&unlisted, *key, keys))
            continue;
        for (int part = 0; move_key(&unlisted, page_key_part(key, part), keys);)
            part++;
        for (int part = -1; move_key(&unlisted, page_key_part(key, part), keys);)
            part--;
    }
    keys->count = MIN(keys->count, MAX_BEQUEST_PAGES);
    idmap_free(&unlisted);
    vec_free(&ranked);
}

static void bequeath(role *r)
{
    peers *p = &r->peers;
    digest_vec keys = {0};
    list_bequest(r->setup.pool, &keys);
    p->bequest = keys.count && p->known_links ? BEQUEST_OPEN : BEQUEST_SETTLED;
    if (p->bequest == BEQUEST_OPEN) {
        p->bequest_link = __builtin_ctzll(p->known_links);
        p->bequest_end_ms = p->bequest_end_ms ? p->bequest_end_ms : p->now_ms + BEQUEST_MS;
        send_bequest(r, p->bequest_link, 0, &keys);
    }
    vec_free(&keys);
}

static void settle(peers *p)
{
    if (p->bequest == BEQUEST_OPEN)
        p->bequest = BEQUEST_SETTLED;
}

void bequest_on_message(role *r, const Wire__Bequest *bequest, uint32_t link)
{
    if (bequest->heir_left && r->peers.bequest == BEQUEST_OPEN) {
        r->peers.bequest = BEQUEST_UNMADE;
    } else if (!bequest->keys.len) {
        settle(&r->peers);
    } else if (r->peers.inheritances.count == MAX_INHERITANCES) {
        send_bequest(r, link, bequest->testator, &(digest_vec){0});
    } else {
        /* The more recently used half of its own cache stays. */
        page_counts own = page_pool_counts(r->setup.pool);
        inheritance *added = xmalloc(sizeof *added);
        *added = (inheritance){.testator = bequest->testator,
                               .link = link,
                               .keys = peers_read_keys(bequest->keys, own.free + own.cached / 2)};
        vec_push(&r->peers.inheritances, added);
    }
}

static void end_inheritance(role *r, size_t index)
{
    inheritance *ended = r->peers.inheritances.items[index];
    vec_remove(&r->peers.inheritances, index);
    fetch_end(ended->fetch);
    /* The most used came first, but are to be evicted last. */
    for (size_t i = ended->n_asked; i-- > 0;) {
        int32_t page = page_pool_find(r->setup.pool, &ended->keys.items[i]);
        if (page != NO_PAGE)
            page_pool_release(r->setup.pool, page);
    }
    vec_free(&ended->keys);
    free(ended);
}

void bequest_on_router_lost(role *r, uint32_t link)
{
    if (r->peers.bequest_link == link)
        settle(&r->peers);
    for (size_t i = r->peers.inheritances.count; i-- > 0;)
        if (r->peers.inheritances.items[i]->link == link)
            end_inheritance(r, i);
}

/* False once it is over. */
static bool inherit(role *r, inheritance *in)
{
    if (!in->end_ms)
        in->end_ms = r->peers.now_ms + BEQUEST_MS;
    if (r->draining || r->peers.now_ms >= in->end_ms)
        return false;
    while (!in->fetch || fetch_is_done(in->fetch)) {
        fetch_end(in->fetch);
        in->fetch = NULL;
        digest_vec next = {
            .items = in->keys.items + in->n_asked,
            .count = MIN(in->keys.count - in->n_asked, (size_t)LOANS_AT_ONCE * peers_loan_pages(r))};
        if (!next.count || !peers_have_room(r, &next))
            return false;
        in->n_asked += next.count;
        in->fetch = borrowing_begin(r, &next, in->link,
                                    (peer_offer){.lender = in->testator, .patience_ms = BEQUEST_MS});
    }
    return true;
}

void bequest_tend(role *r)
{
    peers *p = &r->peers;
    for (size_t i = p->inheritances.count; i-- > 0;) {
        inheritance *in = p->inheritances.items[i];
        if (!inherit(r, in)) {
            send_bequest(r, in->link, in->testator, &(digest_vec){0});
            end_inheritance(r, i);
        }
    }
    if (p->bequest == BEQUEST_UNMADE && r->draining && !r->requests.ranked.count)
        bequeath(r);
    if (p->now_ms >= p->bequest_end_ms)
        settle(p);
}

void bequest_free(role *r)
{
    while (r->peers.inheritances.count)
        end_inheritance(r, r->peers.inheritances.count - 1);
    vec_free(&r->peers.inheritances);
}
