/* /tokenize and /detokenize: each appends its whole reply to `out`. Any thread. */
#pragma once

#include "router/api/served_model.h"

bool api_tokenize(const served_model *m, const buf *body, uint32_t max_context, buf *out, api_error *err);
bool api_detokenize(const served_model *m, const buf *body, buf *out, api_error *err);
