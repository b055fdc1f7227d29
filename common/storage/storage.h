/* The bytes of the tiers below the pool. Each rank keeps its own share of a page, in its own host memory and
 * files, and carries out the orders of the leader's tiers, with a thread for each lane. */
#pragma once

#include "group/errands.h"
#include "kv/tiers.h"

typedef struct storage storage;

typedef struct {
    backend *backend;
    courier *courier;
    page_store store;
    int n_host_pages; /* not 0, and the same in every rank */
    int keeper; /* the rank that fills this one's host memory and files: itself, or one with equal pages */
    bool is_shared; /* Several ranks have that keeper, all on one host. */

    const char *disk_folder; /* NULL for no disk */
    uint64_t disk_bytes;     /* as in disk_cache.h */
    digest share;            /* as in page_file.h */
    int n_shares;            /* of each page */
} storage_config;

/* In every rank, before the first step. Close it after a failure too. A disk that does not answer is left
 * out. */
bool storage_open(const storage_config *config, storage **out, error *err);

/* After courier_stop. False, and nothing is freed, if a disk keeps some thread from ending. Accepts NULL. */
bool storage_close(storage *s);

/* The rest is for the leader's scheduler thread, and accepts NULL for no storage. */

/* Its sizes. */
void storage_log(const storage *s);

tiers *storage_create_tiers(storage *s, page_pool *pool);

/* Readable while something is to be delivered, or -1. */
int storage_fd(const storage *s);

/* Results, and a bounded number of the disk's changes. */
void storage_deliver(storage *s, tiers *to);
