#include "kv/page_pool.h"

#include <string.h>
#include <sys/queue.h>

#include "base/alloc.h"
#include "base/idmap.h"
#include "kv/page_key.h"

typedef struct page_state {
    TAILQ_ENTRY(page_state) by_age; /* while cached */
    uint32_t n_references;
    bool published;
    digest key;
} page_state;

struct page_pool {
    page_state *pages;
    int32_t *free_pages; /* a stack, so that memory which was touched once is reused first */
    int n_pages, n_free, n_cached;
    TAILQ_HEAD(, page_state) cached;
    idmap by_key;
    short_key_vec *events;
};

static void record(page_pool *pool, const page_state *page)
{
    if (pool->events)
        vec_push(pool->events, page_event(page_key_short(&page->key), page->published));
}

page_pool *page_pool_create(int n_pages)
{
    page_pool *pool = xcalloc(1, sizeof *pool);
    pool->pages = xcalloc(n_pages, sizeof *pool->pages);
    pool->free_pages = xcalloc(n_pages, sizeof *pool->free_pages);
    pool->n_pages = pool->n_free = n_pages;
    for (int i = 0; i < n_pages; i++)
        pool->free_pages[i] = n_pages - 1 - i;
    TAILQ_INIT(&pool->cached);
    return pool;
}

void page_pool_free(page_pool *pool)
{
    if (!pool)
        return;
    idmap_free(&pool->by_key);
    free(pool->free_pages);
    free(pool->pages);
    free(pool);
}

page_counts page_pool_counts(const page_pool *pool)
{
    return (page_counts){pool->n_pages, pool->n_free, pool->n_cached,
                         pool->n_pages - page_pool_available(pool)};
}

int page_pool_available(const page_pool *pool)
{
    return pool->n_free + pool->n_cached;
}

static void leave_cache(page_pool *pool, page_state *page)
{
    TAILQ_REMOVE(&pool->cached, page, by_age);
    pool->n_cached--;
}

static void unpublish(page_pool *pool, page_state *page)
{
    idmap_remove(&pool->by_key, page_key_short(&page->key));
    page->published = false;
    record(pool, page);
}

static int32_t evict_oldest(page_pool *pool)
{
    page_state *page = TAILQ_FIRST(&pool->cached);
    leave_cache(pool, page);
    unpublish(pool, page);
    return (int32_t)(page - pool->pages);
}

bool page_pool_take(page_pool *pool, int n, int32_t *out)
{
    if (n > page_pool_available(pool))
        return false;
    for (int i = 0; i < n; i++) {
        out[i] = pool->n_free ? pool->free_pages[--pool->n_free] : evict_oldest(pool);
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

int32_t page_pool_find(page_pool *pool, const digest *key)
{
    page_state *page = published_under(pool, key);
    if (!page)
        return NO_PAGE;
    if (page->n_references++ == 0)
        leave_cache(pool, page);
    return (int32_t)(page - pool->pages);
}

static page_state *held_page(page_pool *pool, int32_t page)
{
    CHECK(page >= 0 && page < pool->n_pages && pool->pages[page].n_references > 0);
    return &pool->pages[page];
}

void page_pool_publish(page_pool *pool, int32_t page, const digest *key)
{
    page_state *state = held_page(pool, page);
    if (idmap_get(&pool->by_key, page_key_short(key)))
        return;
    CHECK(!state->published);
    state->published = true;
    state->key = *key;
    idmap_put(&pool->by_key, page_key_short(key), state);
    record(pool, state);
}

void page_pool_withdraw(page_pool *pool, int32_t page)
{
    page_state *state = held_page(pool, page);
    if (state->published)
        unpublish(pool, state);
}

void page_pool_release(page_pool *pool, int32_t page)
{
    page_state *state = held_page(pool, page);
    if (--state->n_references > 0)
        return;
    if (state->published) {
        TAILQ_INSERT_TAIL(&pool->cached, state, by_age);
        pool->n_cached++;
    } else {
        pool->free_pages[pool->n_free++] = page;
    }
}

void page_pool_release_all(page_pool *pool, page_vec *pages)
{
    while (pages->count)
        page_pool_release(pool, pages->items[--pages->count]);
}

static bool audit_lists(const page_pool *pool, bool *listed, error *err)
{
    for (int i = 0; i < pool->n_free; i++) {
        int32_t page = pool->free_pages[i];
        if (listed[page] || pool->pages[page].published)
            return FAIL(err, "page %d is free twice, or free and published", page);
        listed[page] = true;
    }
    for (const page_state *state = TAILQ_FIRST(&pool->cached); state; state = TAILQ_NEXT(state, by_age)) {
        int32_t page = (int32_t)(state - pool->pages);
        if (listed[page] || !state->published || published_under(pool, &state->key) != state)
            return FAIL(err, "page %d is cached twice, or not under its key", page);
        listed[page] = true;
    }
    for (int page = 0; page < pool->n_pages; page++)
        if (!listed[page] || pool->pages[page].n_references)
            return FAIL(err, "page %d has leaked, with %u references", page, pool->pages[page].n_references);
    return (page_pool_available(pool) == pool->n_pages && pool->by_key.count == (size_t)pool->n_cached) ||
           FAIL(err, "%d free pages, %d cached ones and %zu keys do not add up to %d pages", pool->n_free,
                pool->n_cached, pool->by_key.count, pool->n_pages);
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
            vec_push(keys, page_key_short(&pool->pages[i].key));
}
