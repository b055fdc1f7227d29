/* The prompt as the start of a text completion. */
#pragma once

#include "router/api/choice.h"

/* Before the choice's first token. `scores` is NULL if the request wants none or the prompt has only one
 * token. */
void echo_prompt(choice *c, const Wire__PromptScores *scores);

/* Keeps the scores for `prompt_logprobs`. */
void echo_list_scores(choice *c, const Wire__PromptScores *scores);
