/* Brings pages into the pool from wherever they are, while other work computes, and publishes them there. A
 * fetch holds its pages until it is ended. Fetches that want the same page share one copy of it. A page that
 * fails to come is only a miss. Scheduler thread only. */
#pragma once

#include "kv/tiers.h"

typedef struct fetch fetch;

/* A source of the pages that no tier has. Zeros for none. */
typedef struct {
    void *context;

    /* Is to fill these pages of the pool, and to call fetch_on_arrival once for each key, later, when nothing
     * can write its page any more. It copies the lists. */
    void (*bring)(void *context, const digest *keys, const int32_t *pages, int count);
} fetch_peer;

/* How many of the pool's available pages a fetch of these keys would take. */
int fetch_count_pages(const tiers *t, const digest_vec *keys);

/* That many are available. Keys beyond the tier `farthest` come from the peer, if there is one. */
fetch *fetch_begin(tiers *t, const digest_vec *keys, cache_tier farthest, const fetch_peer *peer);

/* Begins to read the first of those that lie on the disk into host memory. It takes nothing of the pool. */
void fetch_read_ahead(tiers *t, const digest_vec *keys);

/* Whether each page has come or failed. */
bool fetch_is_done(fetch *f);

/* Its pages that the disk has still to give. */
int fetch_count_unread(const fetch *f);

/* At any time. Its pages stay in the pool's cache. Accepts NULL. */
void fetch_end(fetch *f);

void fetch_on_arrival(tiers *t, const digest *key, bool is_whole);
