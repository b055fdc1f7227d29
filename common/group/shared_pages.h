/* The ranks' pools as one, for the leader's transfers. Page n is page n in every rank.
 *
 * On the wire a row lies as it does in a worker with one rank, so workers with any numbers of ranks can pair.
 */
#pragma once

#include "group/ranks.h"
#include "transfer/transfer.h"

enum { MAX_ROW_PARTS = 4 };

/* How a rank's cache rows come from whole ones. Each part of a whole row is cut into `n_shards` runs of
 * `bytes`, and adjacent ranks have the same shard if there are more of them. With no parts, all have it all.
 */
typedef struct {
    int n_parts, n_shards;
    int own_bytes, whole_bytes; /* of a row */
    struct {
        int own_at, whole_at, bytes;
    } parts[MAX_ROW_PARTS];
} row_split;

/* The sizes of whole pages. */
static inline page_store row_split_whole_store(const row_split *split, page_store own)
{
    if (split->n_parts)
        own.layer_page_bytes = (size_t)PAGE_TOKENS * split->whole_bytes;
    return own;
}

typedef struct shared_pages shared_pages;

/* In every rank. The others start a thread that serves the leader. */
shared_pages *shared_pages_open(ranks *r, backend *b, const page_store *store, const row_split *split,
                                error *err);

/* Likewise, after the leader's transfers have closed. Accepts NULL. */
void shared_pages_close(shared_pages *s);

page_mover shared_pages_mover(shared_pages *s);
