/* Before a sequence is seated, what its hit needs is fetched into the pool, where admission then finds it as
 * it does any cached pages. Meanwhile it has a slot, and the pages for the rest of it are promised. */
#pragma once

#include "schedule/role.h"

typedef enum { FETCH_NEEDLESS, FETCH_BEGUN, FETCH_LACKS_PAGES } fetch_verdict;

/* For a sequence that waits. It must leave `n_spare_pages` available. */
fetch_verdict fetching_begin(role *r, sequence *seq, int n_spare_pages);

/* Whether the disk has turned out too slow for the rest of its fetch, or has been silent for too long. Begun
 * again, the fetch then takes only what is nearer. */
bool fetching_is_futile(const role *r, const sequence *seq);

void fetching_end(sequence *seq);
