/* Log-probabilities in the shapes of OpenAI's two APIs. */
#pragma once

#include "router/api/reply_format.h"

/* How far the writing has come. Start from a zeroed one. */
typedef struct {
    size_t list, item;
} logprobs_place;

/* Appends the value of "logprobs" for these tokens: null if the request asked for none. False if it stopped
 * because `out` has REPLY_SLICE_BYTES. */
bool logprobs_write(const api_request *request, const tokenizer *t, const reply_tokens *tokens,
                    logprobs_place *place, buf *out);

/* Likewise, the items of vLLM's "prompt_logprobs" after the first, which is null. */
bool logprobs_write_prompt(const api_request *request, const tokenizer *t, const reply_tokens *tokens,
                           size_t *n_written, buf *out);
