/* What the files behind tiers.h and fetch.h share. */
#pragma once

#include <sys/queue.h>

#include "base/idmap.h"
#include "kv/fetch.h"
#include "kv/page_key.h"

/* One item of an order. */
typedef struct job {
    TAILQ_ENTRY(job) in_lane;
    order_kind kind;
    order_item item;
    bool ends_order;
    bool is_void;     /* its key was withdrawn meanwhile */
    bool is_wanted;   /* in host memory, and not only passing through */
    bool is_for_disk; /* a save, which a write follows */
} job;

typedef struct {
    TAILQ_HEAD(, job) jobs;
    job *first_unsent;
    bool is_timed;    /* tiers_tend has seen its oldest order, */
    int64_t since_ms; /* first at this time */
} lane;

/* Bounded: when full it takes no more, which only costs hits. */
typedef struct {
    digest_vec keys;
    size_t n_taken;
} key_queue;

/* A page on its way into the pool. */
typedef struct arrival arrival;
typedef TAILQ_HEAD(arrival_list, arrival) arrival_list;

struct tiers {
    tiers_setup setup;
    page_pool *pool, *host, *disk;
    bool writes_through;
    page_news news;
    int64_t n_added_in_epoch, epoch_end_ms; /* The first counts the disk's pages. */
    key_queue unsaved, unwritten;

    lane lanes[N_LANES];
    idmap filling, writing; /* jobs by short key: those that fill a slot of host memory, and writes */
    int n_jobs[ORDER_CLEAR + 1];
    int n_saves_for_disk;
    uint64_t n_reads; /* so far, which spreads them over lanes */

    idmap arriving;
    arrival_list unread, reading; /* from the disk, before and after they have a slot */
    arrival_list landing;         /* the others */
    int n_unread;

    int64_t now_ms, next_growth_ms;
    int64_t measured_ms; /* when the disk's rate last was */
    bool has_read;       /* since the last tiers_tend */
    bool disk_is_hung;
    tier_report reports[N_TIERS];
};

/* tier_jobs.c */
job *tiers_add_job(tiers *t, order_kind kind, order_item item);
void tiers_send_orders(tiers *t);
job *tiers_take_job(tiers *t, tier_lane from); /* The caller frees it. */

/* tiers.c. A held slot of host memory, or NO_PAGE for now. */
int32_t tiers_take_slot(tiers *t, bool is_passing);
void tiers_release_slot(tiers *t, int32_t slot, bool is_wanted);
void tiers_start_reads(tiers *t); /* and sends all orders */
void tiers_read_news(tiers *t);
void tiers_add_write(tiers *t, const digest *key); /* if host memory has it */
void tiers_erase(tiers *t, const digest *key);     /* from the disk */

/* fetch.c */
cache_tier fetch_locate(const tiers *t, const digest *key); /* N_TIERS if it is not on its way */
void fetch_start_reads(tiers *t);
void fetch_on_filled(tiers *t, const digest *key);
void fetch_on_withdrawn(tiers *t, const digest *key);
void fetch_on_flush(tiers *t);
void fetch_give_up_disk(tiers *t);
void fetch_free_arrivals(tiers *t);
