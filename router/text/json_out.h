/* JSON values written straight into a buffer, for paths where building a tree would cost too much. */
#pragma once

#include <stdint.h>

#include "base/buf.h"

/* `text` is UTF-8, and may hold NUL. */
void json_out_string(buf *out, const char *text, size_t length);

/* The same without the quotes. */
void json_out_characters(buf *out, const char *text, size_t length);

/* For a C string of any bytes: those that are not UTF-8 become U+FFFD. NULL becomes null. */
void json_out_text(buf *out, const char *text);

void json_out_integer(buf *out, int64_t value);
void json_out_integers(buf *out, const int32_t *values, size_t count);

/* With the digits that tell any two floats apart. JSON has no infinity, so -9999 is the least, as in OpenAI's
 * replies. */
void json_out_logprob(buf *out, float value);

/* The comma before item `index` of a list. */
static inline void json_out_separator(buf *out, size_t index)
{
    if (index)
        buf_append_byte(out, ',');
}
