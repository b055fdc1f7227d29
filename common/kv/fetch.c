#include "base/macros.h"
#include "base/transition.h"
#include "kv/tiers_state.h"

enum { MAX_READS = 1024 };

/* Only in the last two states before its end can anything write its page, so a hung disk keeps none. */
typedef enum { NEW, UNREAD, READING, LOADING, FROM_PEER, ENDED } arrival_state;

/* It has a reference to its page until it ends, and is freed once no fetch waits for it either. */
struct arrival {
    TAILQ_ENTRY(arrival) in_state;
    arrival_state state;
    digest key;
    int32_t page;
    int n_waiting;
    bool is_void;
};

struct fetch {
    tiers *tiers;
    page_vec pages;
    VEC(arrival *) awaited;
    size_t n_ended; /* of the leading ones */
};

static arrival_list *list_of(tiers *t, arrival_state state)
{
    return state == UNREAD ? &t->unread : state == READING ? &t->reading : &t->landing;
}

static void enter(tiers *t, arrival *a, arrival_state state)
{
    static const state_rule STATES[] = {
        [NEW] = {"new", TO(UNREAD) | TO(LOADING) | TO(FROM_PEER)},
        [UNREAD] = {"unread", TO(READING) | TO(LOADING) | TO(ENDED)},
        [READING] = {"reading", TO(LOADING) | TO(ENDED)},
        [LOADING] = {"loading", TO(ENDED)},
        [FROM_PEER] = {"from a peer", TO(ENDED)},
        [ENDED] = {"ended", 0},
    };
    if (a->state != NEW)
        TAILQ_REMOVE(list_of(t, a->state), a, in_state);
    t->n_unread += (state == UNREAD) - (a->state == UNREAD);
    a->state = transition(STATES, a->state, state);
    if (state != ENDED)
        TAILQ_INSERT_TAIL(list_of(t, state), a, in_state);
}

static arrival *arrival_of(const tiers *t, const digest *key)
{
    return idmap_get(&t->arriving, page_key_short(key));
}

static bool waits_for_disk(const arrival *a)
{
    return a && (a->state == UNREAD || a->state == READING);
}

cache_tier fetch_locate(const tiers *t, const digest *key)
{
    const arrival *a = arrival_of(t, key);
    return !a ? N_TIERS : waits_for_disk(a) ? TIER_DISK : TIER_HOST;
}

static void end_arrival(tiers *t, arrival *a, bool is_whole)
{
    enter(t, a, ENDED);
    idmap_remove(&t->arriving, page_key_short(&a->key));
    if (is_whole && !a->is_void)
        page_pool_publish(t->pool, a->page, &a->key);
    page_pool_release(t->pool, a->page);
    if (!a->n_waiting)
        free(a);
}

static bool start_load(tiers *t, arrival *a)
{
    int32_t slot = page_pool_find(t->host, &a->key);
    if (slot == NO_PAGE)
        return false;
    enter(t, a, LOADING);
    tiers_add_job(t, ORDER_LOAD, (order_item){.key = a->key, .slot = slot, .page = a->page});
    return true;
}

/* False if it must wait for a slot. */
static bool start_read(tiers *t, const digest *key)
{
    if (idmap_get(&t->filling, page_key_short(key)))
        return true;
    bool has_room = t->n_jobs[ORDER_READ] < MIN(CEIL_DIV(t->setup.n_host_pages, 2), MAX_READS);
    int32_t slot = has_room ? tiers_take_slot(t, true) : NO_PAGE;
    if (slot != NO_PAGE)
        idmap_put(&t->filling, page_key_short(key),
                  tiers_add_job(t, ORDER_READ, (order_item){.key = *key, .slot = slot}));
    return slot != NO_PAGE;
}

void fetch_start_reads(tiers *t)
{
    for (arrival *a; (a = TAILQ_FIRST(&t->unread)) && start_read(t, &a->key);)
        enter(t, a, READING);
}

void fetch_read_ahead(tiers *t, const digest_vec *keys)
{
    for (const digest *key = keys->items; key < keys->items + keys->count; key++)
        if (tiers_locate(t, key) == TIER_DISK && !arrival_of(t, key) && !start_read(t, key))
            break;
    tiers_start_reads(t);
}

void fetch_on_filled(tiers *t, const digest *key)
{
    arrival *a = arrival_of(t, key);
    if (waits_for_disk(a) && !start_load(t, a))
        end_arrival(t, a, false);
}

void fetch_on_arrival(tiers *t, const digest *key, bool is_whole)
{
    arrival *a = arrival_of(t, key);
    CHECK(a && !waits_for_disk(a));
    end_arrival(t, a, is_whole);
}

void fetch_on_withdrawn(tiers *t, const digest *key)
{
    arrival *a = arrival_of(t, key);
    if (waits_for_disk(a))
        end_arrival(t, a, false);
    else if (a)
        a->is_void = true;
}

static void fail_all(tiers *t, arrival_list *list)
{
    for (arrival *a = TAILQ_FIRST(list), *next; a; a = next) {
        next = TAILQ_NEXT(a, in_state);
        end_arrival(t, a, false);
    }
}

void fetch_give_up_disk(tiers *t)
{
    fail_all(t, &t->unread);
    fail_all(t, &t->reading);
}

void fetch_on_flush(tiers *t)
{
    fetch_give_up_disk(t);
    for (arrival *a = TAILQ_FIRST(&t->landing); a; a = TAILQ_NEXT(a, in_state))
        a->is_void = true;
}

void fetch_free_arrivals(tiers *t)
{
    fail_all(t, &t->landing);
    idmap_free(&t->arriving);
}

int fetch_count_pages(const tiers *t, const digest_vec *keys)
{
    int count = 0;
    for (const digest *key = keys->items; key < keys->items + keys->count; key++)
        count += page_pool_has(t->pool, key) ? !page_pool_is_held(t->pool, key) : !arrival_of(t, key);
    return count;
}

static arrival *add_arrival(tiers *t, const digest *key, bool is_from_peer)
{
    arrival *a = xmalloc(sizeof *a);
    *a = (arrival){.key = *key};
    CHECK(page_pool_take(t->pool, 1, &a->page));
    idmap_put(&t->arriving, page_key_short(key), a);
    if (!start_load(t, a))
        enter(t, a, is_from_peer ? FROM_PEER : UNREAD);
    return a;
}

fetch *fetch_begin(tiers *t, const digest_vec *keys, cache_tier farthest, const fetch_peer *peer)
{
    fetch *f = xcalloc(1, sizeof *f);
    f->tiers = t;
    /* First those that are here, which taking pages for the others might evict. */
    for (size_t i = 0; i < keys->count; i++)
        vec_push(&f->pages, page_pool_find(t->pool, &keys->items[i]));
    digest_vec asked = {0};
    page_vec targets = {0};
    for (size_t i = 0; i < keys->count; i++) {
        const digest *key = &keys->items[i];
        if (f->pages.items[i] != NO_PAGE)
            continue;
        arrival *a = arrival_of(t, key);
        if (!a &&
            (a = add_arrival(t, key, peer->bring && tiers_locate(t, key) > farthest))->state == FROM_PEER) {
            vec_push(&asked, *key);
            vec_push(&targets, a->page);
        }
        a->n_waiting++;
        vec_push(&f->awaited, a);
        page_pool_hold(t->pool, f->pages.items[i] = a->page);
    }
    if (peer->bring && asked.count)
        peer->bring(peer->context, asked.items, targets.items, (int)asked.count);
    vec_free(&asked);
    vec_free(&targets);
    tiers_start_reads(t);
    return f;
}

bool fetch_is_done(fetch *f)
{
    while (f->n_ended < f->awaited.count && f->awaited.items[f->n_ended]->state == ENDED)
        f->n_ended++;
    return f->n_ended == f->awaited.count;
}

int fetch_count_unread(const fetch *f)
{
    int count = 0;
    for (size_t i = f->n_ended; i < f->awaited.count; i++)
        count += waits_for_disk(f->awaited.items[i]);
    return count;
}

void fetch_end(fetch *f)
{
    if (!f)
        return;
    for (size_t i = 0; i < f->awaited.count; i++) {
        arrival *a = f->awaited.items[i];
        if (--a->n_waiting)
            continue;
        if (a->state == ENDED)
            free(a);
        else if (waits_for_disk(a))
            end_arrival(f->tiers, a, false);
    }
    page_pool_release_all(f->tiers->pool, &f->pages);
    vec_free(&f->pages);
    vec_free(&f->awaited);
    free(f);
}
