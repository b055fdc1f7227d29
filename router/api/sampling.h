/* The fields that say how tokens are drawn and when they end, as workers take them. */
#pragma once

#include "baton.pb-c.h"
#include "router/api/served_model.h"

enum { MAX_TOP_LOGPROBS_ASKED = 20, MAX_LOGIT_BIASES = 1024, MAX_STOP_TOKENS = 256 };

/* Fills all but the seed and max_tokens. Free `out` even after a failure. */
bool sampling_read(const served_model *m, const fields *request, bool chat, Wire__Sampling *out);

/* For one token at most, which may be -1. A bias that the request gave it stays. */
void sampling_forbid(const served_model *m, Wire__Sampling *s, int32_t token);

void sampling_free(Wire__Sampling *s);
