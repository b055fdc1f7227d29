/* Shares a step's prompt tokens among the prompts that are ready. */
#pragma once

#include "schedule/roster.h"

typedef struct {
    int n_tokens, n_chunks;
    bool whole_pages;  /* as in step_limits */
    bool weighs_depth; /* attention makes a token dearer the deeper it lies, so it counts for more */
} chunk_room;

static inline chunk_room chunk_room_of(const step_limits *limits)
{
    return (chunk_room){.n_tokens = limits->max_prompt_tokens,
                        .n_chunks = limits->max_chunks,
                        .whole_pages = limits->whole_pages};
}

/* Within a priority, the prompt nearest its end goes first, which gives the best mean time to first token.
 * The top-ranked prompt keeps a quarter of the step, so a long one never starves. `ready` is in order of
 * rank, and is reordered. */
void chunking_plan(step *s, sequence_vec *ready, page_pool *pool, chunk_room room);
