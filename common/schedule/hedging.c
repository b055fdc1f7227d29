#include "schedule/hedging.h"

#include <math.h>

#include "base/macros.h"
#include "kv/prompt_work.h"
#include "schedule/fetching.h"

/* Estimates of a few milliseconds are mostly noise, and reading leaves the device to other work. */
static const double DISK_SLACK_MS = 50;

/* Until a first chunk has been timed. */
static const double GUESSED_TOKEN_MS = 0.25;

static double compute_ms(const role *r, int first_position, int end_position)
{
    Wire__Rates rates = WIRE__RATES__INIT;
    const step_timing *timing = r->setup.timing;
    if (timing)
        step_timing_get_rates(timing, r->setup.limits.max_prompt_tokens, &rates);
    double rough_ms = timing && timing->n_prompt_steps ? timing->least_token_ms : GUESSED_TOKEN_MS;
    prompt_work work = prompt_work_between(first_position, end_position);
    return (rates.token_ms > 0 ? rates.token_ms : rough_ms) * (double)work.tokens +
           rates.attended_ms * (double)work.attended;
}

/* Until its rate is measured, it is taken to be. */
static bool disk_is_quicker(const role *r, int n_pages, int n_near, int n_far)
{
    return n_pages * tiers_report(r->setup.tiers, TIER_DISK).page_ms <
           compute_ms(r, n_near, n_far) + DISK_SLACK_MS;
}

static bool has_disk(const role *r)
{
    return r->setup.tiers && tiers_report(r->setup.tiers, TIER_DISK).n_pages;
}

/* The tokens of a hit that is worth fetching after `n_near`, or 0. */
static int list_far_hit(const role *r, const sequence *seq, int n_near, digest_vec *keys)
{
    if (n_near / PAGE_TOKENS >= seq->n_keys)
        return 0;
    int n_far = fetching_list_hit(r, seq, TIER_DISK, keys);
    bool pays = n_far > n_near && tiers_count_from(r->setup.tiers, keys, TIER_HOST) &&
                disk_is_quicker(r, tiers_count_from(r->setup.tiers, keys, TIER_DISK), n_near, n_far);
    return pays ? n_far : 0;
}

int hedging_count_expected(const role *r, const sequence *seq)
{
    if (!has_disk(r) || tiers_disk_is_late(r->setup.tiers))
        return 0;
    digest_vec keys = {0};
    int n_far = list_far_hit(r, seq, sequence_count_cached(seq, r->setup.pool), &keys);
    vec_free(&keys);
    return n_far;
}

/* It keeps the page of its next token. If a snapshot or a window finds no room, it computes on. */
static void lend_to_fetch(role *r, sequence *seq, const digest_vec *keys)
{
    page_pool *pool = r->setup.pool;
    int n_needed = fetch_count_pages(r->setup.tiers, keys);
    int n_lent = MIN(n_needed, (int)seq->pages.count - seq->n_computed / PAGE_TOKENS - 1);
    if (n_needed > n_lent + page_pool_available(pool))
        return;
    while (n_lent--)
        page_pool_release(pool, seq->pages.items[--seq->pages.count]);
    seq->hedge.fetch = fetch_begin(r->setup.tiers, keys, TIER_DISK, &(fetch_peer){0});
}

static void ask_disk(role *r, sequence *seq)
{
    tiers *t = r->setup.tiers;
    digest_vec keys = {0};
    if ((seq->hedge.n_far = list_far_hit(r, seq, seq->n_computed, &keys))) {
        if (tiers_disk_delivers(t) || !tiers_count_from(t, &keys, TIER_DISK))
            lend_to_fetch(r, seq, &keys);
        else
            fetch_read_ahead(t, &keys);
    }
    vec_free(&keys);
}

/* Giving up keeps the pages that have come, unless a hit needs a snapshot or a window after them. */
static bool is_let_down(const role *r, const sequence *seq)
{
    int n_unread = fetch_count_unread(seq->hedge.fetch), n_far = seq->hedge.n_far;
    bool resumes_anywhere = !seq->state.n_pages && !seq->sliding.rule.n_parts;
    int n_kept = MAX(seq->n_computed, resumes_anywhere ? n_far - n_unread * PAGE_TOKENS : 0);
    return n_unread && (tiers_disk_is_late(r->setup.tiers) || !disk_is_quicker(r, n_unread, n_kept, n_far));
}

static void jump_ahead(role *r, sequence *seq, bool is_done)
{
    sequence_hedge *own = &seq->hedge;
    fetch_end(own->fetch);
    own->fetch = NULL;
    sequence_adopt_cached(seq, r->setup.pool);
    seq->n_promised = sequence_pages_missing(seq);
    /* The hedge was the worker's own precaution, so it does not shorten a hit that came whole. */
    if (seq->n_computed >= own->n_far)
        seq->n_cached = seq->n_computed;
    if (is_done)
        own->n_far = 0;
}

/* Answers are taken only between steps, so a whole chunk would hold up a disk that is about to give one. */
static int count_brief_tokens(const role *r, const sequence *seq)
{
    double page_ms = compute_ms(r, seq->n_computed, seq->n_computed + PAGE_TOKENS);
    return PAGE_TOKENS * (int)MIN(ceil(tiers_disk_answer_ms(r->setup.tiers) / page_ms), seq->n_keys);
}

void hedging_tend(role *r, sequence *seq, int64_t now_ms)
{
    sequence_hedge *own = &seq->hedge;
    if (own->n_far && !hedging_rests(seq))
        ask_disk(r, seq);
    if (own->fetch) {
        own->brief_until_ms = now_ms + tiers_disk_answer_ms(r->setup.tiers);
        bool is_done = fetch_is_done(own->fetch);
        if (is_done || is_let_down(r, seq))
            jump_ahead(r, seq, is_done);
    }
    own->n_most_tokens = own->n_far && now_ms < own->brief_until_ms ? count_brief_tokens(r, seq) : 0;
}

void hedging_begin(role *r, sequence *seq, int64_t now_ms)
{
    if (!has_disk(r) || seq->imported)
        return;
    const tiers *t = r->setup.tiers;
    seq->hedge.brief_until_ms = tiers_disk_is_late(t) ? 0 : now_ms + tiers_disk_answer_ms(t);
    seq->hedge.n_far = seq->n_keys * PAGE_TOKENS; /* until it has looked */
    hedging_tend(r, seq, now_ms);
    hedging_reclaim(seq, r->setup.pool);
}

bool hedging_reclaim(sequence *seq, page_pool *pool)
{
    if (seq->n_promised && page_pool_extend(pool, &seq->pages, seq->n_promised))
        seq->n_promised = 0;
    return !seq->n_promised;
}
