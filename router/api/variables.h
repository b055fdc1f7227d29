/* What a chat request gives its template, besides the messages. */
#pragma once

#include "router/api/served_model.h"

/* An object that the caller owns, and whose members may be the request's own. NULL on failure. */
json_t *variables_read(const served_model *m, const fields *request, bool continues);
