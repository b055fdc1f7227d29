#include "router/cluster/prompt_scores.h"

bool prompt_scores_add(prompt_scores *s, const Wire__PromptScores *piece, size_t n_prompt, int32_t n_top)
{
    size_t n = piece->n_logprobs;
    if (!n || piece->first_position != prompt_scores_next_position(s) ||
        piece->first_position + n > n_prompt || piece->n_top_tokens != n * (size_t)n_top ||
        piece->n_top_logprobs != piece->n_top_tokens)
        return false;
    vec_append(&s->logprobs, piece->logprobs, n);
    vec_append(&s->top_tokens, piece->top_tokens, piece->n_top_tokens);
    vec_append(&s->top_logprobs, piece->top_logprobs, piece->n_top_logprobs);
    return true;
}

Wire__PromptScores prompt_scores_view(const prompt_scores *s)
{
    Wire__PromptScores all = WIRE__PROMPT_SCORES__INIT;
    all.first_position = 1;
    all.logprobs = s->logprobs.items;
    all.n_logprobs = s->logprobs.count;
    all.top_tokens = s->top_tokens.items;
    all.n_top_tokens = s->top_tokens.count;
    all.top_logprobs = s->top_logprobs.items;
    all.n_top_logprobs = s->top_logprobs.count;
    return all;
}

void prompt_scores_free(prompt_scores *s)
{
    vec_free(&s->logprobs);
    vec_free(&s->top_tokens);
    vec_free(&s->top_logprobs);
}
