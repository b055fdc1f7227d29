/* /tokenize and /detokenize: each appends its whole reply to `out`. Any thread. */
#pragma once

#include "router/api/served_model.h"

bool api_tokenize(const served_model *m, const fields *request, uint32_t max_context, buf *out);
bool api_detokenize(const served_model *m, const fields *request, uint32_t max_context, buf *out);
