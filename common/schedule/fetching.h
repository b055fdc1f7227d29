/* Before a sequence is seated, what its hit needs is fetched into the pool from host memory or a peer, and
 * admission then finds it as it does any cached pages. Meanwhile it has a slot, and the pages for the rest of
 * it are promised. The disk's pages come later, as in hedging.h. */
#pragma once

#include "schedule/role.h"

typedef enum { FETCH_NEEDLESS, FETCH_BEGUN, FETCH_LACKS_PAGES } fetch_verdict;

/* As sequence_list_hit, with the tiers up to `farthest`. It replaces the keys. */
int fetching_list_hit(const role *r, const sequence *seq, cache_tier farthest, digest_vec *keys);

/* sequence_find_branch, over all the worker's tiers. */
void fetching_find_branch(const role *r, sequence *seq);

/* For a sequence that waits. It must leave `n_spare_pages` available. */
fetch_verdict fetching_begin(role *r, sequence *seq, int n_spare_pages);

/* Whether a loan shares pages with another's fetch from a disk that is late. */
bool fetching_is_futile(const role *r, const sequence *seq);

void fetching_end(sequence *seq);
