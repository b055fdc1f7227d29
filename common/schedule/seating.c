#include "schedule/seating.h"

#include "schedule/fetching.h"
#include "schedule/hedging.h"

enum {
    PATIENCE_MS = 2000, /* for which others may pass a sequence that does not fit */
    GRACE_MS = 250,     /* for a seat to come free by itself, which wastes no work */
    MAX_REFUSALS = 8,   /* bounds the work of one round */
};

typedef struct {
    role *role;
    const seating_rules *rules;
    int64_t now_ms;
    int n_seated;   /* with those that fetch */
    int n_promised; /* pages, to those */
    bool is_stepping, is_freeing;
} round_state;

static sequence *ranked(const round_state *s, size_t index)
{
    return s->role->requests.ranked.items[index];
}

static bool has_rivals(const round_state *s)
{
    return s->role->requests.tenants.count > 1;
}

static int spare_pages(const round_state *s)
{
    return s->n_seated * s->rules->n_spare_pages + s->n_promised;
}

static bool seat(const round_state *s, sequence *seq, int n_spare_pages)
{
    fetching_find_branch(s->role, seq);
    if (!s->rules->try_seat(s->role, seq, n_spare_pages))
        return false;
    hedging_begin(s->role, seq, s->now_ms);
    return true;
}

static bool try_seat(round_state *s, sequence *seq)
{
    if (s->n_seated >= s->rules->n_slots)
        return false;
    fetch_verdict verdict = fetching_begin(s->role, seq, spare_pages(s));
    if (verdict == FETCH_LACKS_PAGES || (verdict == FETCH_NEEDLESS && !seat(s, seq, spare_pages(s))))
        return false;
    seq->standing.was_refused = false;
    s->n_seated++;
    s->n_promised += seq->n_promised;
    return true;
}

/* Before all others, whatever their rank, since their pages are held. If replies have grown into what was
 * promised, or the disk has let it down, a sequence waits again like any. */
static void seat_fetched(round_state *s)
{
    for (size_t i = 0; i < s->role->requests.ranked.count; i++) {
        sequence *seq = ranked(s, i);
        bool is_done = seq->fetch && fetch_is_done(seq->fetch);
        if (!is_done && !(seq->fetch && fetching_is_futile(s->role, seq)))
            continue;
        s->n_promised -= seq->n_promised;
        fetching_end(seq);
        s->n_seated -= !is_done || !seat(s, seq, s->n_promised);
        s->n_promised += seq->n_promised;
    }
}

/* Fetches share pages, so all of them end before any page is taken back. */
static void tend_hedges(const round_state *s)
{
    for (size_t i = 0; i < s->role->requests.ranked.count; i++)
        if (s->rules->state_of(ranked(s, i)) == SEAT_COMPUTING)
            hedging_tend(s->role, ranked(s, i), s->now_ms);
    for (size_t i = 0; i < s->role->requests.ranked.count; i++)
        if (s->rules->state_of(ranked(s, i)) == SEAT_COMPUTING)
            hedging_reclaim(ranked(s, i), s->role->setup.pool);
}

/* The loser's tenant keeps at least what the winner's gets, so the two never trade back. A tenant's first
 * sequence may displace any but another's first, however large it is. */
static bool may_displace(const round_state *s, const sequence *winner, const sequence *loser)
{
    const sequence_standing *w = &winner->standing, *l = &loser->standing;
    seat_state state = s->rules->state_of(loser);
    if (w->tenant == l->tenant || (state != SEAT_COMPUTING && state != SEAT_IDLE))
        return false;
    if (w->precedence != l->precedence)
        return w->precedence < l->precedence;
    return w->share_before ? l->share_before >= w->share_after : l->share_before > 0;
}

/* An estimate, since pages may be shared. */
static bool could_make_room(const round_state *s, size_t index)
{
    const sequence *winner = ranked(s, index);
    const page_pool *pool = s->role->setup.pool;
    int n_losers = 0, n_pages = page_pool_available(pool);
    for (size_t i = index + 1; i < s->role->requests.ranked.count; i++) {
        if (may_displace(s, winner, ranked(s, i))) {
            n_losers++;
            n_pages += sequence_count_pages(ranked(s, i));
        }
    }
    return n_losers && roster_pages_of(winner) - sequence_count_cached(winner, pool) / PAGE_TOKENS +
                               (s->n_seated - n_losers) * s->rules->n_spare_pages <=
                           n_pages;
}

static bool seat_by_force(round_state *s, size_t index)
{
    sequence *winner = ranked(s, index);
    if (!has_rivals(s) || (s->is_stepping && s->now_ms - winner->arrival_ms < GRACE_MS) ||
        !could_make_room(s, index))
        return false;
    /* Nothing passes it from now on, or the losers would come straight back. */
    winner->standing.was_refused = true;
    winner->standing.patient_until_ms = s->now_ms;
    for (size_t i = s->role->requests.ranked.count - 1; i > index && !s->is_freeing; i--) {
        if (!may_displace(s, winner, ranked(s, i)))
            continue;
        s->n_promised -= ranked(s, i)->n_promised;
        s->is_freeing = !s->rules->displace(s->role, ranked(s, i));
        s->n_seated -= !s->is_freeing;
        s->is_freeing |= page_pool_count_pinned(s->role->setup.pool) > 0;
        if (try_seat(s, winner))
            return true;
    }
    return false;
}

/* Among tenants, patience starts with the first refusal: a long queue of one must not stop the others at
 * once. */
static bool lets_others_pass(const round_state *s, sequence *refused)
{
    sequence_standing *own = &refused->standing;
    if (!own->was_refused)
        own->patient_until_ms = (has_rivals(s) ? s->now_ms : refused->arrival_ms) + PATIENCE_MS;
    own->was_refused = true;
    return s->now_ms < own->patient_until_ms;
}

void seating_admit(role *r, const seating_rules *rules, int64_t now_ms)
{
    round_state s = {.role = r, .rules = rules, .now_ms = now_ms};
    if (r->setup.tiers) {
        tiers_tend(r->setup.tiers, now_ms);
        peers_tend(r, now_ms);
        tend_hedges(&s);
    }
    roster_rank(&r->requests, rules->n_slots, page_pool_counts(r->setup.pool).total);
    for (size_t i = 0; i < r->requests.ranked.count; i++) {
        seat_state state = rules->state_of(ranked(&s, i));
        s.n_seated += state != SEAT_WANTED || ranked(&s, i)->fetch;
        s.n_promised += ranked(&s, i)->n_promised;
        s.is_stepping |= state == SEAT_COMPUTING;
        s.is_freeing |= state == SEAT_FREEING;
    }
    s.is_freeing |= page_pool_count_pinned(r->setup.pool) > 0;
    seat_fetched(&s);
    int n_refused = 0;
    for (size_t i = 0; i < r->requests.ranked.count; i++) {
        sequence *seq = ranked(&s, i);
        if (rules->state_of(seq) != SEAT_WANTED || seq->fetch || try_seat(&s, seq) || seat_by_force(&s, i))
            continue;
        if (s.n_seated >= rules->n_slots || ++n_refused == MAX_REFUSALS || !lets_others_pass(&s, seq))
            return;
    }
}

bool seating_send_back(role *r, sequence *seq)
{
    role_send_preempted(r, seq);
    r->n_preemptions++;
    r->type->cancel(r, seq);
    return false;
}
