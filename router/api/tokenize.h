/* /tokenize and /detokenize, as the steps of an api_endpoint. Any thread. */
#pragma once

#include "router/api/prompt.h"

bool api_tokenize(const served_model *m, const fields *request, api_prompt *out);
void api_report_tokens(const token_vec *prompt, uint32_t max_context, buf *out);

bool api_detokenize(const served_model *m, const fields *request, buf *out);
