/* Reads texts out of Python source, without running it. */
#pragma once

#include <jansson.h>

#include "base/buf.h"
#include "base/error.h"

/* The last value that the top level assigns to `name`, which the caller owns, or NULL if there is none.
 * Fails, naming the line, unless that is a string literal or a dict of them. */
bool python_constant_read(const buf *source, const char *name, json_t **out, error *err);
