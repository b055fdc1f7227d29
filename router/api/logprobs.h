/* Log-probabilities in the shapes of OpenAI's two APIs. */
#pragma once

#include "router/api/choice.h"

/* Appends the value of "logprobs" for the choice's current piece: null if the request asked for none. */
void logprobs_write(const choice *c, buf *out);
