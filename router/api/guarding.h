/* Keeps a request's text from becoming control tokens on its way through a chat template. */
#pragma once

#include <jansson.h>

#include "tokenizer/tokenizer.h"

/* A copy of a template's variables, which the caller owns, with every string and key guarded. Only the
 * markers of reasoning in an assistant's `content` are left as they are: templates look for them there. */
json_t *guard_variables(const tokenizer *t, const json_t *variables);
