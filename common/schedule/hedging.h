/* Hedged reads of the disk. A sequence whose hit continues there is seated as if there were no disk, and
 * computes while the first pages are read. Once the disk answers, it rests, lends its blank pages to a fetch,
 * and then jumps over what has come. It computes again whenever the disk is late, and gives the disk up if it
 * overtakes it. So it needs no more of the pool than a fetch alone would. */
#pragma once

#include "schedule/role.h"

/* The tokens of the hit that a waiting sequence can expect of the disk, or 0. */
int hedging_count_expected(const role *r, const sequence *seq);

/* For a sequence that has just been seated. */
void hedging_begin(role *r, sequence *seq, int64_t now_ms);

/* For each one that computes, before each step. */
void hedging_tend(role *r, sequence *seq, int64_t now_ms);

/* After those calls: takes back the pages that it lent to a fetch which has ended. If others hold them for
 * now, they are promised to it, and the result is false. */
bool hedging_reclaim(sequence *seq, page_pool *pool);

/* Whether it must be given no chunk. */
static inline bool hedging_rests(const sequence *seq)
{
    return seq->hedge.fetch || seq->n_promised;
}
