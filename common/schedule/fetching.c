#include "schedule/fetching.h"

#include "base/macros.h"
#include "schedule/peers_state.h"

typedef struct {
    const tiers *tiers;
    cache_tier farthest;
} reach;

static bool is_within(const void *place, const digest *key)
{
    const reach *r = place;
    return tiers_locate(r->tiers, key) <= r->farthest;
}

int fetching_list_hit(const role *r, const sequence *seq, cache_tier farthest, digest_vec *keys)
{
    reach within = {.tiers = r->setup.tiers, .farthest = farthest};
    keys->count = 0;
    return sequence_list_hit(seq, r->setup.pool, (key_finder){.has = is_within, .place = &within}, keys);
}

void fetching_find_branch(const role *r, sequence *seq)
{
    reach within = {.tiers = r->setup.tiers, .farthest = TIER_DISK};
    if (within.tiers)
        sequence_find_branch(seq, (key_finder){.has = is_within, .place = &within});
}

/* The router has seen at the lender all that a hit of this length needs. */
static int list_offered_hit(const role *r, const sequence *seq, digest_vec *keys)
{
    sequence offered = *seq;
    offered.n_keys = MIN(seq->offer.n_pages, seq->n_keys - seq->n_barred);
    offered.n_barred = 0;
    return fetching_list_hit(r, &offered, N_TIERS, keys);
}

/* Returns the hit's tokens. Host memory is always worth it, and a peer is if the router offers it. */
static int choose_hit(const role *r, const sequence *seq, bool *borrows, digest_vec *keys)
{
    int n_offered = seq->offer.lender ? list_offered_hit(r, seq, keys) : 0;
    int n_own = fetching_list_hit(r, seq, TIER_HOST, keys);
    return (*borrows = n_offered > n_own) ? list_offered_hit(r, seq, keys) : n_own;
}

static bool can_unpark(const tiers *t, const sequence *seq)
{
    return seq->parked.count && !tiers_count_from(t, &seq->parked, TIER_DISK);
}

static fetch_verdict begin(role *r, sequence *seq, int n_spare_pages, digest_vec *keys)
{
    tiers *t = r->setup.tiers;
    int n_rest = 0;
    bool borrows = false;
    if (can_unpark(t, seq)) {
        vec_append(keys, seq->parked.items, seq->parked.count);
    } else {
        int n_tokens = choose_hit(r, seq, &borrows, keys);
        n_rest = MAX(0, roster_pages_of(seq) - n_tokens / PAGE_TOKENS);
    }
    if (!tiers_count_from(t, keys, TIER_HOST) ||
        (int)keys->count + n_rest > page_pool_counts(r->setup.pool).total)
        return FETCH_NEEDLESS;
    if (fetch_count_pages(t, keys) + n_rest + n_spare_pages > page_pool_available(r->setup.pool))
        return FETCH_LACKS_PAGES;
    seq->fetch = borrows ? borrowing_begin(r, keys, seq->link, seq->offer)
                         : fetch_begin(t, keys, TIER_HOST, &(fetch_peer){0});
    seq->n_promised = n_rest;
    seq->offer = (peer_offer){0};
    if (!fetch_is_done(seq->fetch))
        return FETCH_BEGUN;
    fetching_end(seq); /* It has failed at once, so no event would follow. */
    return FETCH_NEEDLESS;
}

fetch_verdict fetching_begin(role *r, sequence *seq, int n_spare_pages)
{
    const tiers *t = r->setup.tiers;
    if (!t || !(tiers_report(t, TIER_HOST).n_most || seq->offer.lender || tiers_use_pool(t)))
        return FETCH_NEEDLESS;
    digest_vec keys = {0};
    fetch_verdict verdict = begin(r, seq, n_spare_pages, &keys);
    vec_free(&keys);
    return verdict;
}

bool fetching_is_futile(const role *r, const sequence *seq)
{
    return tiers_disk_is_late(r->setup.tiers) && fetch_count_unread(seq->fetch);
}

void fetching_end(sequence *seq)
{
    fetch_end(seq->fetch);
    seq->fetch = NULL;
    seq->n_promised = 0;
}
