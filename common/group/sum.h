/* Adds up the ranks' partial results, in the order of the ranks, which NCCL's own sums do not promise. */
#pragma once

#include "group/ranks.h"

size_t ranks_sum_scratch_items(int n_ranks, size_t max_items);

/* Queued. Every rank's `items`, a multiple of 8, become the sum. */
void ranks_sum(ranks *r, backend *b, bf16 *items, size_t n_items, bf16 *scratch);
