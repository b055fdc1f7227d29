/* A prompt's log-probabilities, gathered piece by piece over a generation's attempts. A zeroed one is empty.
 */
#pragma once

#include <stdbool.h>

#include "base/vec.h"
#include "baton.pb-c.h"

typedef struct {
    VEC(float) logprobs, top_logprobs;
    token_vec top_tokens;
} prompt_scores;

static inline uint32_t prompt_scores_next_position(const prompt_scores *s)
{
    return 1 + (uint32_t)s->logprobs.count;
}

/* Refuses a piece that is out of order or malformed. */
bool prompt_scores_add(prompt_scores *s, const Wire__PromptScores *piece, size_t n_prompt, int32_t n_top);

/* Points into `s`. */
Wire__PromptScores prompt_scores_view(const prompt_scores *s);

void prompt_scores_free(prompt_scores *s);
