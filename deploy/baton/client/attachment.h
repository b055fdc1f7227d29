/* Images that go with a question. */
#pragma once

#include <jansson.h>

#include "base/error.h"

/* Appends an `image_url` part to `parts`. `source` is a file, or an https URL for the server to fetch. */
bool attachment_add(json_t *parts, const char *source, error *err);
