#include "router/cluster/hits.h"

#include "router/cluster/pairs.h"
#include "rpc/rpc.h"

/* A lender may be this late, beyond the time that computing would have taken. */
enum { LEAST_PATIENCE_MS = 2000, MOST_PATIENCE_MS = 600000 };

void hits_free(hits *h)
{
    sha256_free(h->hash);
    vec_free(&h->matches);
    vec_free(&h->lenders);
}

/* One that drains still lends. */
static bool has_usable_cache(const worker *w)
{
    return w->connected && !w->lost && w->status->prefix_cache &&
           w->status->state != WIRE__WORKER_STATE__WORKER_STUCK;
}

const uint64_t *hits_keys(hits *h, const worker *w, const digest *origin)
{
    return has_usable_cache(w) ? prompt_keys_get(h->keys, h->hash, w->status->keys_next_token, origin) : NULL;
}

static match match_in(hits *h, const worker *w, const digest *origin)
{
    const uint64_t *keys = hits_keys(h, w, origin);
    return (match){
        .mirror = &w->cache, .keys = keys, .n_keys = keys ? page_key_count(h->request->n_prompt) : 0};
}

void hits_begin(hits *h, const worker_vec *workers, prompt_keys *keys, const cost_request *request)
{
    if (!h->hash)
        h->hash = sha256_create();
    h->workers = workers;
    h->keys = keys;
    h->request = request;
    h->matches.count = h->lenders.count = 0;
    for (size_t i = 0; i < workers->count; i++)
        vec_push(&h->matches, match_in(h, workers->items[i], &workers->items[i]->origin));
    match_find(h->matches.items, h->matches.count);
}

static int64_t tokens_of(uint32_t n_pages)
{
    return (int64_t)n_pages * PAGE_TOKENS;
}

/* Of a hit's `n_pages`, those that lie beyond a tier. Its snapshot and window are taken to lie with the last.
 */
static int64_t count_beyond(const match *m, cache_tier tier, uint32_t n_pages, resume_rule rule)
{
    return n_pages > m->n_held[tier] ? n_pages - m->n_held[tier] + resume_rule_count_pages(rule) : 0;
}

static hit hit_within(const worker *w, const match *m, cache_tier farthest)
{
    uint32_t n_pages = match_count_resumable(m, farthest, w->resuming);
    int64_t n_unpooled = count_beyond(m, TIER_POOL, n_pages, w->resuming),
            n_on_disk = count_beyond(m, TIER_HOST, n_pages, w->resuming);
    return (hit){.n_pooled = tokens_of(MIN(n_pages, m->n_held[TIER_POOL])),
                 .n_own = tokens_of(n_pages),
                 .n_cached = tokens_of(n_pages),
                 .fetch_ms = cost_load_ms(w, TIER_HOST, n_unpooled - n_on_disk) +
                             cost_load_ms(w, TIER_DISK, n_on_disk)};
}

static hit quicker_of(const hits *h, const worker *w, hit near, hit far)
{
    return far.n_cached >= near.n_cached && far.fetch_ms + cost_wait_ms(w, h->request, far.n_cached) <
                                                near.fetch_ms + cost_wait_ms(w, h->request, near.n_cached)
               ? far
               : near;
}

/* A worker always uses its host memory. */
static hit own_hit(const hits *h, const worker *w, const match *m)
{
    hit near = hit_within(w, m, TIER_HOST);
    const Wire__Tier *disk = w->status->disk_cache;
    if (m->n_held[TIER_DISK] == m->n_held[TIER_HOST] || (disk && disk->hung))
        return near;
    return quicker_of(h, w, near, hit_within(w, m, TIER_DISK));
}

static double borrow_ms(const hits *h, const lender *from, uint32_t n_held)
{
    int64_t n_pages = from->n_pages - n_held + resume_rule_count_pages(from->worker->resuming);
    return cost_borrow_ms(from->worker, h->request->now_ms, n_pages,
                          from->n_pages - MAX(from->n_pooled, n_held));
}

/* One that has missed two heartbeats is probably frozen. */
static bool may_lend(const worker *w, const worker *borrower, int64_t now_ms)
{
    return w->kind == borrower->kind && !w->backlogged && !w->hung_up &&
           now_ms - w->heard_ms <= 2 * RPC_HEARTBEAT_MS &&
           !pair_is_paused(&borrower->failed_lenders, w->id, now_ms);
}

static lender find_lender(const hits *h, const worker *borrower)
{
    const cost_request *r = h->request;
    lender best = {.kind = borrower->kind};
    double best_ms = cost_compute_ms(borrower, r, 0);
    for (size_t i = 0; i < h->workers->count; i++) {
        const worker *w = h->workers->items[i];
        const match *m = &h->matches.items[i];
        if (!m->n_held[TIER_HOST] || !may_lend(w, borrower, r->now_ms) ||
            (best.worker && cost_compute_ms(borrower, r, tokens_of(m->n_held[TIER_HOST])) >= best_ms))
            continue;
        uint32_t n_pages = match_count_lendable(m, w->resuming);
        lender next = {
            .kind = w->kind, .worker = w, .n_pages = n_pages, .n_pooled = MIN(n_pages, m->n_held[TIER_POOL])};
        double next_ms = borrow_ms(h, &next, 0) + cost_compute_ms(borrower, r, tokens_of(n_pages));
        if (n_pages && (!best.worker || next_ms < best_ms)) {
            best = next;
            best_ms = next_ms;
        }
    }
    return best;
}

static lender lender_for(hits *h, const worker *borrower)
{
    if (borrower->failed_lenders.count) /* Others of its kind have more to choose from. */
        return find_lender(h, borrower);
    for (size_t i = 0; i < h->lenders.count; i++)
        if (h->lenders.items[i].kind == borrower->kind)
            return h->lenders.items[i];
    vec_push(&h->lenders, find_lender(h, borrower));
    return h->lenders.items[h->lenders.count - 1];
}

static hit with_sharing(hit found, const worker *w, const match *m)
{
    if (worker_decodes(w) && m->n_held[TIER_POOL])
        found.n_shared = sharing_find(&w->sharing, m->keys, m->n_keys);
    return found;
}

static hit best_hit(hits *h, const worker *w, const match *m, bool may_borrow)
{
    hit own = own_hit(h, w, m);
    lender from = may_borrow && m->keys ? lender_for(h, w) : (lender){0};
    if (!from.worker || from.worker == w || tokens_of(from.n_pages) < own.n_cached)
        return own;
    uint32_t n_held = MIN(from.n_pages, m->n_held[TIER_HOST]), n_pooled = MIN(n_held, m->n_held[TIER_POOL]);
    hit borrowed = {.n_pooled = tokens_of(n_pooled),
                    .n_own = MIN(own.n_own, tokens_of(n_held)),
                    .n_cached = tokens_of(from.n_pages),
                    .fetch_ms =
                        MAX(cost_load_ms(w, TIER_HOST, n_held - n_pooled), borrow_ms(h, &from, n_held)),
                    .lender = from.worker};
    return borrowed.n_cached > borrowed.n_own ? quicker_of(h, w, own, borrowed) : own;
}

hit hits_for_computing(hits *h, size_t index, bool may_borrow)
{
    const worker *w = h->workers->items[index];
    const match *m = &h->matches.items[index];
    return with_sharing(best_hit(h, w, m, may_borrow), w, m);
}

hit hits_for_receiving(hits *h, size_t index, const digest *origin)
{
    const worker *w = h->workers->items[index];
    match m = h->matches.items[index];
    if (!digest_equal(origin, &w->origin)) {
        m = match_in(h, w, origin);
        match_find(&m, 1);
    }
    int64_t n_pooled = tokens_of(m.n_held[TIER_POOL]);
    hit pooled = {.n_pooled = n_pooled, .n_own = n_pooled, .n_cached = n_pooled};
    hit loaded = m.n_held[TIER_HOST] > m.n_held[TIER_POOL] ? hit_within(w, &m, TIER_HOST) : pooled;
    return with_sharing(loaded.n_cached > n_pooled ? loaded : pooled, w, &m);
}

peer_offer hits_offer(const hits *h, const worker *borrower, const hit *found)
{
    if (!found->lender)
        return (peer_offer){0};
    double spared_ms = cost_compute_ms(borrower, h->request, found->n_own) -
                       cost_compute_ms(borrower, h->request, found->n_cached);
    return (peer_offer){.lender = found->lender->id,
                        .n_pages = (int)(found->n_cached / PAGE_TOKENS),
                        .patience_ms =
                            (int)MIN(LEAST_PATIENCE_MS + MAX(spared_ms, found->fetch_ms), MOST_PATIENCE_MS)};
}
