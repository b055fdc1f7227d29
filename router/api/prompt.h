/* A request's prompt as token ids. Time grows with the request's size, so large ones belong off the loop. */
#pragma once

#include "router/api/served_model.h"

/* Renders `messages` and what else reaches the template, and appends the tokens. */
bool prompt_from_chat(const served_model *m, const fields *request, token_vec *out);

/* `value` is the field `prompt`, or an item of it: a string or a list of token ids. */
bool prompt_from_value(const served_model *m, const fields *request, const json_t *value, token_vec *out);
