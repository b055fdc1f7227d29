/* The prefix cache below the pool: host memory and, through that, a disk. It keeps their indexes and decides
 * what is copied when. It is a state machine that is given the time and gives orders, so it runs without
 * memory or threads in a simulator. Scheduler thread only.
 *
 * A page is saved before the pool needs its place, so eviction never waits: when it is published
 * (write-through) if host memory is at least twice the pool, and else when it nears eviction, so that the two
 * hold different pages. Every published page goes to the disk, as fast as that takes them. fetch.h brings
 * pages back. */
#pragma once

#include "kv/page_pool.h"
#include "kv/tier_order.h"

enum {
    MAX_TIER_PAGES = 1 << 20,
    DISK_PATIENCE_MS = 500, /* for a read to end, after which the disk counts as hung */
    TIERS_TICK_MS = 100,    /* the most that tiers_tick_ms gives */
};

typedef struct tiers tiers;

typedef struct {
    page_pool *pool;
    int n_host_pages, n_disk_pages;      /* at most; the second needs the first */
    int n_growth_pages;                  /* of host memory, in one order */
    int n_copy_pages, n_disk_copy_pages; /* in one order to or from the pool, and the disk */

    /* Each order is answered by one tiers_on_result, later, and in order within its lane. */
    void *storage;
    void (*order)(void *storage, tier_lane lane, const tier_order *order);
} tiers_setup;

/* Of one tier. Compared as bytes, so it has no padding. */
typedef struct {
    uint32_t n_pages, n_most; /* that it has, and may come to have */
    uint64_t n_stored, n_loaded, n_failures;
    uint64_t is_hung;
    double page_ms; /* to bring one to the tier above, or 0 until measured */
} tier_report;

/* With no host pages it serves only fetches from peers. The pool is empty, and outlives it. */
tiers *tiers_create(const tiers_setup *setup);

/* After every fetch has ended, and once no order is being carried out. */
void tiers_free(tiers *t);

void tiers_on_result(tiers *t, const order_result *result);

/* The disk has gained or lost a page, perhaps by another worker's hand. */
void tiers_on_disk_change(tiers *t, const digest *key, bool is_there);

/* Before pages are taken from the pool for a step, and after results have come. */
void tiers_tend(tiers *t, int64_t now_ms);

/* Starts to save these pages of the pool to host memory now, before they can be taken. */
void tiers_keep(tiers *t, const digest_vec *keys);

/* Whether any order is unanswered. */
bool tiers_are_busy(const tiers *t);

/* The longest time between calls of tiers_tend while they are busy. */
int tiers_tick_ms(const tiers *t);

/* The time within which the disk should answer a read, by its measured rate. */
int tiers_disk_answer_ms(const tiers *t);

/* Whether it has left a read unanswered for longer. */
bool tiers_disk_is_late(const tiers *t);

/* Whether it has answered one within that time, and is late with none. */
bool tiers_disk_delivers(const tiers *t);

/* Whether they hold or pin pages of the pool. */
bool tiers_use_pool(const tiers *t);

/* Whether pages are still on their way to a disk that answers. */
bool tiers_are_writing(const tiers *t);

/* Empties every tier, the pool's cache too. Sequences keep the pages that they hold. */
void tiers_flush(tiers *t);

/* The nearest tier that has the key, or N_TIERS. A page on its way into the pool counts as in host memory
 * once it needs no disk. A hung disk has nothing. */
cache_tier tiers_locate(const tiers *t, const digest *key);

/* How many of the keys lie no nearer than that tier. */
int tiers_count_from(const tiers *t, const digest_vec *keys, cache_tier nearest);

/* Of a tier below the pool. */
tier_report tiers_report(const tiers *t, cache_tier tier);

/* As page_pool_record and page_pool_list, for the tiers below the pool. */
void tiers_record(tiers *t, short_key_vec *events);
void tiers_list(const tiers *t, short_key_vec *keys);
