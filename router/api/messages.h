/* A chat as clients send it, turned into the one form that templates expect. */
#pragma once

#include "router/api/fields.h"

/* The request's `messages`, which the caller owns, with each content one string. With `parse_arguments`, past
 * tool calls' arguments become objects where their text is one. NULL on failure. */
json_t *messages_read(const fields *request, bool parse_arguments);
