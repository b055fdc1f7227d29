/* Shares a step's prompt tokens among the prompts that are ready. */
#pragma once

#include "schedule/roster.h"

/* Within a priority, the prompt nearest its end goes first, which gives the best mean time to first token.
 * The top-ranked prompt keeps a quarter of the step, so a long one never starves. `ready` is in order of
 * rank, and is reordered. */
void chunking_plan(step *s, sequence_vec *ready, page_pool *pool, const step_limits *limits);
