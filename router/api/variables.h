/* What a chat request gives its template, besides the messages. */
#pragma once

#include "router/api/chat_traits.h"
#include "router/api/fields.h"

/* An object that the caller owns, and whose members may be the request's own. NULL on failure. */
json_t *variables_read(const chat_traits *traits, const fields *request, bool continues);
