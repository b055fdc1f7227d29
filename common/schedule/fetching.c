#include "schedule/fetching.h"

#include "base/macros.h"
#include "schedule/peers_state.h"

/* Estimates of a few milliseconds are mostly noise, and reading leaves the device to other work. */
static const double DISK_SLACK_MS = 50;

/* Of the time that a fetch is to spare, the share that it may spend on a disk that has fallen silent. */
static const double SILENCE_SHARE = 0.25;

/* Until prefill has been timed. It is slow for a GPU, and only keeps a worker from waiting long for a bad
 * disk. */
static const double GUESSED_TOKEN_MS = 0.25;

typedef struct {
    const tiers *tiers;
    cache_tier farthest;
} reach;

static bool is_within(const void *place, const digest *key)
{
    const reach *r = place;
    return tiers_locate(r->tiers, key) <= r->farthest;
}

static int list_hit(const role *r, const sequence *seq, cache_tier farthest, digest_vec *keys)
{
    reach within = {.tiers = r->setup.tiers, .farthest = farthest};
    keys->count = 0;
    return sequence_list_hit(seq, r->setup.pool, (key_finder){.has = is_within, .place = &within}, keys);
}

static int count_at_least(const tiers *t, const digest_vec *keys, cache_tier nearest)
{
    int count = 0;
    for (size_t i = 0; i < keys->count; i++)
        count += tiers_locate(t, &keys->items[i]) >= nearest;
    return count;
}

/* Until its rate is measured, it is taken to be. Silence counts from the disk's oldest read, whoever asked
 * for it, so prompts do not each wait anew. */
static bool disk_is_quicker(const role *r, int n_pages, prompt_work spared)
{
    Wire__Rates rates = WIRE__RATES__INIT;
    if (r->setup.timing)
        step_timing_get_rates(r->setup.timing, r->setup.limits.max_prompt_tokens, &rates);
    double token_ms = rates.token_ms > 0 ? rates.token_ms : GUESSED_TOKEN_MS;
    double compute_ms = token_ms * (double)spared.tokens + rates.attended_ms * (double)spared.attended;
    return n_pages * tiers_report(r->setup.tiers, TIER_DISK).page_ms < compute_ms + DISK_SLACK_MS &&
           (double)tiers_disk_silence_ms(r->setup.tiers) < SILENCE_SHARE * compute_ms + DISK_SLACK_MS;
}

/* The tokens of a hit that takes the disk's pages too, or `n_near` if that is not worth it. */
static int list_disk_hit(const role *r, const sequence *seq, int n_near, digest_vec *keys)
{
    if (!tiers_report(r->setup.tiers, TIER_DISK).n_pages)
        return n_near;
    int n_far = list_hit(r, seq, TIER_DISK, keys);
    bool pays = n_far > n_near && disk_is_quicker(r, count_at_least(r->setup.tiers, keys, TIER_DISK),
                                                  prompt_work_between(n_near, n_far));
    return pays ? n_far : n_near;
}

/* The router has seen at the lender all that a hit of this length needs. */
static int list_offered_hit(const role *r, const sequence *seq, digest_vec *keys)
{
    sequence offered = *seq;
    offered.n_keys = MIN(seq->offer.n_pages, seq->n_keys - seq->n_barred);
    offered.n_barred = 0;
    return list_hit(r, &offered, N_TIERS, keys);
}

/* Returns the hit's tokens. Host memory is always worth it, and a peer is if the router offers it. */
static int choose_hit(const role *r, sequence *seq, bool *borrows, digest_vec *keys)
{
    digest_vec far = {0};
    int n_near = list_hit(r, seq, TIER_HOST, keys);
    int n_far = seq->offer.lender ? list_offered_hit(r, seq, &far) : 0;
    if (!(*borrows = n_far > n_near))
        n_far = list_disk_hit(r, seq, n_near, &far);
    if (n_far > n_near) {
        keys->count = 0;
        vec_append(keys, far.items, far.count);
    }
    vec_free(&far);
    seq->spared = prompt_work_between(n_near, n_far);
    return n_far;
}

static bool can_unpark(const tiers *t, const sequence *seq)
{
    return seq->parked.count && !count_at_least(t, &seq->parked, TIER_DISK);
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
    if (!count_at_least(t, keys, TIER_HOST) ||
        (int)keys->count + n_rest > page_pool_counts(r->setup.pool).total)
        return FETCH_NEEDLESS;
    if (fetch_count_pages(t, keys) + n_rest + n_spare_pages > page_pool_available(r->setup.pool))
        return FETCH_LACKS_PAGES;
    seq->fetch = borrows ? borrowing_begin(r, keys, seq->link, seq->offer)
                         : fetch_begin(t, keys, TIER_DISK, &(fetch_peer){0});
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
    if (!t || !(tiers_report(t, TIER_HOST).n_most || seq->offer.lender))
        return FETCH_NEEDLESS;
    digest_vec keys = {0};
    fetch_verdict verdict = begin(r, seq, n_spare_pages, &keys);
    vec_free(&keys);
    return verdict;
}

bool fetching_is_futile(const role *r, const sequence *seq)
{
    int n_unread = fetch_count_unread(seq->fetch);
    return n_unread && !disk_is_quicker(r, n_unread, seq->spared);
}

void fetching_end(sequence *seq)
{
    fetch_end(seq->fetch);
    seq->fetch = NULL;
    seq->n_promised = 0;
}
