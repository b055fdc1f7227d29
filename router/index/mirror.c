#include "router/index/mirror.h"

#include "base/macros.h"
#include "kv/page_key.h"

enum { SEARCHES_AT_ONCE = 32 };

void mirror_free(mirror *m)
{
    key_set_free(&m->stored);
    key_set_free(&m->guessed);
    key_set_free(&m->arriving);
}

static void add_bounded(key_set *set, uint64_t event)
{
    if (set->count < MIRROR_MAX_PAGES)
        key_set_add(set, page_event_key(event));
}

/* Events after a gap are applied too: until the snapshot comes, a hint that is nearly right is the best. */
void mirror_on_events(mirror *m, const Wire__CacheEvents *message)
{
    uint64_t end = message->first + message->n_events;
    if (end <= m->n_applied || end < message->first)
        return;
    m->skipped |= message->first > m->n_applied;
    for (uint64_t i = MAX(m->n_applied, message->first) - message->first; i < message->n_events; i++) {
        if (page_event_stores(message->events[i]))
            add_bounded(&m->stored, message->events[i]);
        else
            key_set_remove(&m->stored, page_event_key(message->events[i]));
    }
    m->n_applied = end;
    mirror_on_heartbeat(m, end);
}

void mirror_on_heartbeat(mirror *m, uint64_t n_events)
{
    m->n_known = MAX(m->n_known, n_events);
}

static void adopt_snapshot(mirror *m)
{
    key_set_free(&m->stored);
    m->stored = m->arriving;
    m->arriving = (key_set){0};
    m->next_part = 0;
    m->n_applied = m->arriving_n_events;
    m->skipped = false;
    m->n_snapshots++;
}

void mirror_on_snapshot(mirror *m, const Wire__Snapshot *message)
{
    mirror_on_heartbeat(m, message->n_events);
    if (message->part == 0 || mirror_is_exact(m)) {
        key_set_free(&m->arriving);
        m->arriving_n_events = message->n_events;
        m->next_part = 0;
    }
    /* Snapshots with one number are equal, part for part, so their parts may mix. */
    if (mirror_is_exact(m) || message->n_events != m->arriving_n_events || message->part != m->next_part)
        return;
    for (size_t i = 0; i < message->n_keys; i++)
        add_bounded(&m->arriving, message->keys[i]);
    m->next_part++;
    if (message->last)
        adopt_snapshot(m);
}

bool mirror_wants_snapshot(mirror *m, int64_t now_ms)
{
    if (mirror_is_exact(m) || now_ms < m->next_request_ms)
        return false;
    m->next_request_ms = now_ms + MIRROR_RETRY_MS;
    return true;
}

void mirror_guess(mirror *m, const uint64_t *keys, size_t n_keys)
{
    for (size_t i = 0; i < n_keys; i++)
        key_set_add(&m->guessed, keys[i]);
}

void mirror_withdraw_guess(mirror *m, const uint64_t *keys, size_t n_keys)
{
    for (size_t i = 0; i < n_keys; i++)
        key_set_remove(&m->guessed, keys[i]);
}

/* The first page goes first, since most workers lack it. */
static uint32_t page_to_try(const mirror_search *s)
{
    return s->n_held ? (s->n_held + s->n_most) / 2 : 0;
}

/* False once all have ended. */
static bool narrow(mirror_search *searches, size_t n_searches)
{
    bool any = false;
    for (const mirror_search *s = searches; s < searches + n_searches; s++) {
        if (s->n_held < s->n_most) {
            key_set_prefetch(&s->mirror->stored, s->keys[page_to_try(s)]);
            key_set_prefetch(&s->mirror->guessed, s->keys[page_to_try(s)]);
            any = true;
        }
    }
    for (mirror_search *s = searches; s < searches + n_searches; s++) {
        if (s->n_held == s->n_most)
            continue;
        uint32_t page = page_to_try(s);
        if (key_set_has(&s->mirror->stored, s->keys[page]) || key_set_has(&s->mirror->guessed, s->keys[page]))
            s->n_held = page + 1;
        else
            s->n_most = page;
    }
    return any;
}

void mirror_match(mirror_search *searches, size_t n_searches)
{
    for (size_t i = 0; i < n_searches; i++)
        searches[i].n_held = 0;
    for (size_t first = 0; first < n_searches; first += SEARCHES_AT_ONCE)
        while (narrow(searches + first, MIN((size_t)SEARCHES_AT_ONCE, n_searches - first)))
            ;
}
