/* Reference-counted KV pages, and the prefix cache over them. It deals in page numbers and never touches
 * their contents. Scheduler thread only.
 *
 * A page is free, held (referenced), or cached: published under a key and unreferenced. Cached pages are
 * evicted in the order in which they were released. */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "base/sha256.h"
#include "base/vec.h"

enum { NO_PAGE = -1 };

typedef struct page_pool page_pool;

typedef struct {
    int total, free, cached, held;
} page_counts;

page_pool *page_pool_create(int n_pages);
void page_pool_free(page_pool *pool);

page_counts page_pool_counts(const page_pool *pool);

/* How many pages `page_pool_take` could give now. */
int page_pool_available(const page_pool *pool);

/* Takes all n pages or none. The caller holds one reference to each. */
bool page_pool_take(page_pool *pool, int n, int32_t *out);

bool page_pool_has(const page_pool *pool, const digest *key);

/* A reference to the page published under `key`, or NO_PAGE. */
int32_t page_pool_find(page_pool *pool, const digest *key);

/* Offers a held page, which must never change again. If the key has a page already, this one stays private.
 */
void page_pool_publish(page_pool *pool, int32_t page, const digest *key);

/* Takes back the offer of a held page, if there is one. Those who hold it keep it. */
void page_pool_withdraw(page_pool *pool, int32_t page);

void page_pool_release(page_pool *pool, int32_t page);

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

/* Appends the short key of every published page. */
void page_pool_list(const page_pool *pool, short_key_vec *keys);
