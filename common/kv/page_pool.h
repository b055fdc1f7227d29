/* Reference-counted KV pages, and the prefix cache over them. It deals in page numbers and never touches
 * their contents, so each lower tier has one as its index too. Scheduler thread only.
 *
 * A page is free, held (referenced), or cached: published under a key and unreferenced. Cached pages are
 * evicted in the order in which they were released. */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "base/sha256.h"
#include "base/vec.h"
#include "kv/page.h"

enum { NO_PAGE = -1 };

typedef struct page_pool page_pool;

typedef struct {
    int total, free, cached, held;
} page_counts;

page_pool *page_pool_create(int n_pages);
void page_pool_free(page_pool *pool);

/* One that starts with no pages, and grows up to `n_most`. */
page_pool *page_pool_create_tier(cache_tier tier, int n_most);
void page_pool_grow(page_pool *pool, int n_total);

page_counts page_pool_counts(const page_pool *pool);

/* How many pages `page_pool_take` could give now. */
int page_pool_available(const page_pool *pool);

/* Takes all n pages or none. The caller holds one reference to each. */
bool page_pool_take(page_pool *pool, int n, int32_t *out);

bool page_pool_has(const page_pool *pool, const digest *key);

/* Some place that may have a key's page: the pool, or wherever else a fetch could bring it from. */
typedef struct {
    bool (*has)(const void *place, const digest *key);
    const void *place;
} key_finder;

static inline bool key_is_in(key_finder in, const digest *key)
{
    return in.has(in.place, key);
}

key_finder page_pool_finder(const page_pool *pool);

/* Whether a reference to the key's page would leave as many available. */
bool page_pool_is_held(const page_pool *pool, const digest *key);

/* The key of the page that would be evicted next, or NULL. */
const digest *page_pool_oldest(const page_pool *pool);

/* A reference to the page published under `key`, or NO_PAGE. */
int32_t page_pool_find(page_pool *pool, const digest *key);

/* Offers a held page, which must never change again. If the key has a page already, this one stays private.
 */
void page_pool_publish(page_pool *pool, int32_t page, const digest *key);

/* The same for a page that is unlikely to be wanted, so that the lower tiers do not copy it. */
void page_pool_publish_quietly(page_pool *pool, int32_t page, const digest *key);

/* The key of a held page. One that has none is published under `private_key`, which the lower tiers do not
 * hear of. */
const digest *page_pool_name(page_pool *pool, int32_t page, const digest *private_key);

/* Takes back the offer of a key, here and in the lower tiers. Those who hold its page keep it. */
void page_pool_withdraw(page_pool *pool, const digest *key);

/* Withdraws every page. */
void page_pool_clear(page_pool *pool);

/* One more reference to a held page. */
void page_pool_hold(page_pool *pool, int32_t page);

void page_pool_release(page_pool *pool, int32_t page);

/* The same, but the page is then the first to be evicted. */
void page_pool_release_unwanted(page_pool *pool, int32_t page);

/* Keeps the key's page, if there is one, from being taken while it is copied. It keeps its place in the
 * cache. */
int32_t page_pool_pin(page_pool *pool, const digest *key);
void page_pool_unpin(page_pool *pool, int32_t page);

/* The pages that only pins keep from being available. */
int page_pool_count_pinned(const page_pool *pool);

/* For when nobody should hold a page: checks that each is either free or cached under its key, and listed
 * once. */
bool page_pool_audit(const page_pool *pool, error *err);

typedef VEC(int32_t) page_vec;

/* Appends n pages, or none if the pool is short. */
bool page_pool_extend(page_pool *pool, page_vec *pages, int n);

/* Last page first, so that the cache loses a prompt's tail before its head. Leaves the list empty. */
void page_pool_release_all(page_pool *pool, page_vec *pages);

typedef VEC(uint64_t) short_key_vec;

/* From now on, appends a page_event to `events` whenever a key is published or evicted. */
void page_pool_record(page_pool *pool, short_key_vec *events);

/* Appends the name of every published page, as in those events. */
void page_pool_list(const page_pool *pool, short_key_vec *keys);

typedef VEC(digest) digest_vec;

/* Appends the keys of the pages that prompts can share: the most often found first, and of equals the last to
 * be evicted. So a prompt's head comes before its tail. A quiet page counts once it has been found. */
void page_pool_list_most_used(const page_pool *pool, digest_vec *keys);

/* What the lower tiers need to know. */
typedef struct {
    digest_vec published, withdrawn;
    digest_vec reused; /* found and released again; each at most once in an epoch */
    uint32_t epoch;    /* the reader's to advance; while it is 0, none is listed */
} page_news;

/* From now on, appends to `news`. */
void page_pool_report(page_pool *pool, page_news *news);

/* Goes through the cached pages that are among the next `n_ahead` to be taken, and gives each one's key once
 * after each release; then NULL. `is_first` says that it has not been given before. */
const digest *page_pool_next_cold(page_pool *pool, int n_ahead, bool *is_first);
