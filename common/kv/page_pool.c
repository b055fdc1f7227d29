#include "kv/page_pool.h"

#include <string.h>
#include <sys/queue.h>

#include "base/alloc.h"
#include "base/idmap.h"
#include "kv/page_key.h"
#include "kv/private_key.h"

typedef struct page_state {
    TAILQ_ENTRY(page_state) by_age; /* while cached */
    uint32_t n_references;
    uint32_t n_uses;       /* times that it was found, since it was published */
    uint32_t reused_epoch; /* when the news last said so */
    bool published, is_quiet, pinned;
    bool is_cold, was_cold; /* given by page_pool_next_cold: since its release, and since it was published */
    digest key;
} page_state;

struct page_pool {
    cache_tier tier;
    page_state *pages;
    page_vec free_pages; /* a stack, so that memory which was touched once is reused first */
    int n_pages, n_most, n_cached;
    int n_pinned, n_cold; /* among the cached */
    TAILQ_HEAD(, page_state) cached;
    page_state *first_warm;
    idmap by_key;
    short_key_vec *events;
    page_news *news;
};

static uint64_t name_of(const page_pool *pool, const page_state *page)
{
    return page_key_in_tier(page_key_short(&page->key), pool->tier);
}

static int32_t number_of(const page_pool *pool, const page_state *page)
{
    return page ? (int32_t)(page - pool->pages) : NO_PAGE;
}

static void record(page_pool *pool, const page_state *page)
{
    if (pool->events)
        vec_push(pool->events, page_event(name_of(pool, page), page->published));
}

page_pool *page_pool_create_tier(cache_tier tier, int n_most)
{
    page_pool *pool = xmalloc(sizeof *pool);
    *pool = (page_pool){.tier = tier, .pages = xcalloc(n_most, sizeof *pool->pages), .n_most = n_most};
    TAILQ_INIT(&pool->cached);
    return pool;
}

void page_pool_grow(page_pool *pool, int n_total)
{
    CHECK(n_total >= pool->n_pages && n_total <= pool->n_most);
    for (int32_t page = n_total; page-- > pool->n_pages;)
        vec_push(&pool->free_pages, page);
    pool->n_pages = n_total;
}

page_pool *page_pool_create(int n_pages)
{
    page_pool *pool = page_pool_create_tier(TIER_POOL, n_pages);
    page_pool_grow(pool, n_pages);
    return pool;
}

void page_pool_free(page_pool *pool)
{
    if (!pool)
        return;
    idmap_free(&pool->by_key);
    vec_free(&pool->free_pages);
    free(pool->pages);
    free(pool);
}

page_counts page_pool_counts(const page_pool *pool)
{
    int n_free = (int)pool->free_pages.count;
    return (page_counts){.total = pool->n_pages,
                         .free = n_free,
                         .cached = pool->n_cached,
                         .held = pool->n_pages - n_free - pool->n_cached};
}

int page_pool_available(const page_pool *pool)
{
    return (int)pool->free_pages.count + pool->n_cached - pool->n_pinned;
}

int page_pool_count_pinned(const page_pool *pool)
{
    return pool->n_pinned;
}

static void leave_cache(page_pool *pool, page_state *page)
{
    if (pool->first_warm == page)
        pool->first_warm = TAILQ_NEXT(page, by_age);
    TAILQ_REMOVE(&pool->cached, page, by_age);
    pool->n_cached--;
    pool->n_pinned -= page->pinned;
    pool->n_cold -= page->is_cold;
    page->is_cold = false;
}

static void unpublish(page_pool *pool, page_state *page)
{
    idmap_remove(&pool->by_key, page_key_short(&page->key));
    page->published = page->was_cold = false;
    page->n_uses = page->reused_epoch = 0;
    record(pool, page);
}

/* One that was withdrawn while pinned is listed as cached until the pin goes. */
static void free_if_unused(page_pool *pool, page_state *page)
{
    if (page->n_references || page->published || page->pinned)
        return;
    leave_cache(pool, page);
    vec_push(&pool->free_pages, number_of(pool, page));
}

static page_state *first_unpinned(page_state *page)
{
    while (page && page->pinned)
        page = TAILQ_NEXT(page, by_age);
    return page;
}

const digest *page_pool_oldest(const page_pool *pool)
{
    const page_state *page = first_unpinned(TAILQ_FIRST(&pool->cached));
    return page ? &page->key : NULL;
}

bool page_pool_take(page_pool *pool, int n, int32_t *out)
{
    if (n > page_pool_available(pool))
        return false;
    page_state *oldest = TAILQ_FIRST(&pool->cached);
    for (int i = 0; i < n; i++) {
        if (!pool->free_pages.count) {
            page_state *evicted = first_unpinned(oldest);
            CHECK(evicted);
            oldest = TAILQ_NEXT(evicted, by_age);
            unpublish(pool, evicted);
            free_if_unused(pool, evicted);
        }
        out[i] = pool->free_pages.items[--pool->free_pages.count];
        pool->pages[out[i]].n_references = 1;
    }
    return true;
}

bool page_pool_extend(page_pool *pool, page_vec *pages, int n)
{
    vec_reserve(pages, pages->count + n);
    if (!page_pool_take(pool, n, pages->items + pages->count))
        return false;
    pages->count += n;
    return true;
}

static page_state *published_under(const page_pool *pool, const digest *key)
{
    page_state *page = idmap_get(&pool->by_key, page_key_short(key));
    return page && digest_equal(&page->key, key) ? page : NULL;
}

bool page_pool_has(const page_pool *pool, const digest *key)
{
    return published_under(pool, key) != NULL;
}

static bool finds(const void *pool, const digest *key)
{
    return page_pool_has(pool, key);
}

key_finder page_pool_finder(const page_pool *pool)
{
    return (key_finder){.has = finds, .place = pool};
}

bool page_pool_is_held(const page_pool *pool, const digest *key)
{
    const page_state *page = published_under(pool, key);
    return page && (page->n_references || page->pinned);
}

int32_t page_pool_find(page_pool *pool, const digest *key)
{
    page_state *page = published_under(pool, key);
    if (!page)
        return NO_PAGE;
    page->n_uses += page->n_uses < UINT32_MAX;
    if (page->n_references++ == 0)
        leave_cache(pool, page);
    return number_of(pool, page);
}

static page_state *held_page(page_pool *pool, int32_t page)
{
    CHECK(page >= 0 && page < pool->n_pages && pool->pages[page].n_references > 0);
    return &pool->pages[page];
}

static void publish(page_pool *pool, int32_t page, const digest *key, bool is_wanted)
{
    page_state *state = held_page(pool, page);
    if (idmap_get(&pool->by_key, page_key_short(key)))
        return;
    CHECK(!state->published);
    state->published = true;
    state->is_quiet = !is_wanted;
    state->key = *key;
    idmap_put(&pool->by_key, page_key_short(key), state);
    record(pool, state);
    if (pool->news && is_wanted)
        vec_push(&pool->news->published, *key);
}

void page_pool_publish(page_pool *pool, int32_t page, const digest *key)
{
    publish(pool, page, key, true);
}

void page_pool_publish_quietly(page_pool *pool, int32_t page, const digest *key)
{
    publish(pool, page, key, false);
}

const digest *page_pool_name(page_pool *pool, int32_t page, const digest *private_key)
{
    page_state *state = held_page(pool, page);
    if (!state->published)
        page_pool_publish_quietly(pool, page, private_key);
    CHECK(state->published);
    return &state->key;
}

void page_pool_withdraw(page_pool *pool, const digest *key)
{
    page_state *page = published_under(pool, key);
    if (pool->news)
        vec_push(&pool->news->withdrawn, *key);
    if (!page)
        return;
    unpublish(pool, page);
    free_if_unused(pool, page);
}

void page_pool_clear(page_pool *pool)
{
    for (page_state *page = pool->pages; page < pool->pages + pool->n_pages; page++) {
        if (page->published) {
            unpublish(pool, page);
            free_if_unused(pool, page);
        }
    }
}

void page_pool_hold(page_pool *pool, int32_t page)
{
    held_page(pool, page)->n_references++;
}

static void note_reuse(const page_pool *pool, page_state *page)
{
    if (!pool->news || !page->n_uses || page->reused_epoch == pool->news->epoch)
        return;
    page->reused_epoch = pool->news->epoch;
    vec_push(&pool->news->reused, page->key);
}

static void release(page_pool *pool, page_state *page, bool is_wanted)
{
    if (is_wanted)
        note_reuse(pool, page);
    if (--page->n_references > 0)
        return;
    if (is_wanted)
        TAILQ_INSERT_TAIL(&pool->cached, page, by_age);
    else
        TAILQ_INSERT_HEAD(&pool->cached, page, by_age);
    if (is_wanted && !pool->first_warm)
        pool->first_warm = page;
    page->is_cold = !is_wanted;
    pool->n_cached++;
    pool->n_cold += page->is_cold;
    pool->n_pinned += page->pinned;
    free_if_unused(pool, page);
}

void page_pool_release(page_pool *pool, int32_t page)
{
    release(pool, held_page(pool, page), true);
}

void page_pool_release_unwanted(page_pool *pool, int32_t page)
{
    release(pool, held_page(pool, page), false);
}

int32_t page_pool_pin(page_pool *pool, const digest *key)
{
    page_state *page = published_under(pool, key);
    if (!page || page->pinned)
        return NO_PAGE;
    page->pinned = true;
    pool->n_pinned += !page->n_references;
    return number_of(pool, page);
}

void page_pool_unpin(page_pool *pool, int32_t page)
{
    page_state *state = &pool->pages[page];
    CHECK(state->pinned);
    state->pinned = false;
    pool->n_pinned -= !state->n_references;
    free_if_unused(pool, state);
}

const digest *page_pool_next_cold(page_pool *pool, int n_ahead, bool *is_first)
{
    for (page_state *page;
         (page = pool->first_warm) && (int)pool->free_pages.count + pool->n_cold < n_ahead;) {
        pool->first_warm = TAILQ_NEXT(page, by_age);
        pool->n_cold++;
        *is_first = !page->was_cold;
        page->is_cold = page->was_cold = true;
        if (page->published)
            return &page->key;
    }
    return NULL;
}

void page_pool_release_all(page_pool *pool, page_vec *pages)
{
    while (pages->count)
        page_pool_release(pool, pages->items[--pages->count]);
}

static bool audit_lists(const page_pool *pool, bool *listed, error *err)
{
    for (size_t i = 0; i < pool->free_pages.count; i++) {
        int32_t page = pool->free_pages.items[i];
        if (listed[page] || pool->pages[page].published)
            return FAIL(err, "page %d is free twice, or free and published", page);
        listed[page] = true;
    }
    for (const page_state *state = TAILQ_FIRST(&pool->cached); state; state = TAILQ_NEXT(state, by_age)) {
        int32_t page = number_of(pool, state);
        if (listed[page] || !state->published || published_under(pool, &state->key) != state)
            return FAIL(err, "page %d is cached twice, or not under its key", page);
        listed[page] = true;
    }
    for (int page = 0; page < pool->n_pages; page++)
        if (!listed[page] || pool->pages[page].n_references)
            return FAIL(err, "page %d has leaked, with %u references", page, pool->pages[page].n_references);
    return (page_pool_available(pool) == pool->n_pages && pool->by_key.count == (size_t)pool->n_cached) ||
           FAIL(err, "%zu free pages, %d cached ones and %zu keys do not add up to %d pages",
                pool->free_pages.count, pool->n_cached, pool->by_key.count, pool->n_pages);
}

bool page_pool_audit(const page_pool *pool, error *err)
{
    bool *listed = xcalloc(pool->n_pages, sizeof *listed);
    bool ok = audit_lists(pool, listed, err);
    free(listed);
    if (!ok)
        error_prefix(err, "the audit of the KV pool failed");
    return ok;
}

void page_pool_record(page_pool *pool, short_key_vec *events)
{
    pool->events = events;
}

void page_pool_list(const page_pool *pool, short_key_vec *keys)
{
    for (int i = 0; i < pool->n_pages; i++)
        if (pool->pages[i].published)
            vec_push(keys, name_of(pool, &pool->pages[i]));
}

typedef struct {
    const page_state *page;
    size_t age;
} listed_page;

static int by_use(const void *left, const void *right)
{
    const listed_page *a = left, *b = right;
    if (a->page->n_uses != b->page->n_uses)
        return a->page->n_uses > b->page->n_uses ? -1 : 1;
    return (a->age > b->age) - (a->age < b->age);
}

static bool is_worth_listing(const page_state *page)
{
    return page->published && !key_is_private(&page->key) && (!page->is_quiet || page->n_uses);
}

void page_pool_list_most_used(const page_pool *pool, digest_vec *keys)
{
    VEC(listed_page) listed = {0};
    vec_reserve(&listed, 1);
    for (const page_state *page = pool->pages; page < pool->pages + pool->n_pages; page++)
        if (is_worth_listing(page) && page->n_references)
            vec_push(&listed, (listed_page){.page = page});
    size_t age = pool->n_cached;
    for (const page_state *page = TAILQ_FIRST(&pool->cached); page; page = TAILQ_NEXT(page, by_age))
        if (is_worth_listing(page))
            vec_push(&listed, (listed_page){.page = page, .age = age--});
    qsort(listed.items, listed.count, sizeof *listed.items, by_use);
    for (size_t i = 0; i < listed.count; i++)
        vec_push(keys, listed.items[i].page->key);
    vec_free(&listed);
}

void page_pool_report(page_pool *pool, page_news *news)
{
    pool->news = news;
}
