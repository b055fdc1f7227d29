/* Files inside URLs: data:[MEDIA TYPE];base64,DATA. */
#pragma once

#include <stddef.h>

#include "base/buf.h"
#include "base/error.h"

bool is_data_url(const char *url);

/* Appends the file. Either alphabet will do, and so will line breaks and missing padding. An error never
 * quotes the data. */
bool data_url_decode(const char *url, size_t length, buf *out, error *err);
