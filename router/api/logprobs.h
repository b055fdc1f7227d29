/* Log-probabilities in the shapes of OpenAI's two APIs. */
#pragma once

#include "router/api/reply_format.h"

/* Appends the value of "logprobs" for these tokens: null if the request asked for none. */
void logprobs_write(const api_request *request, const tokenizer *t, const reply_tokens *tokens, buf *out);
