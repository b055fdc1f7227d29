/* JSON kept as text, so that its spacing and its numbers stay as the model wrote them. */
#pragma once

#include "base/buf.h"
#include "router/parse/cursor.h"

/* Finds the end of an object. A zeroed one is before its opening brace. */
typedef struct {
    size_t depth;
    bool in_string, escaped;
} json_scanner;

/* Moves past bytes of the object, and appends them with the control characters in strings escaped. MATCH_NO
 * stops at a byte that can only be markup: the object was never closed. */
verdict json_scan(json_scanner *s, cursor *c, buf *out);

/* Reads {"name": ..., "arguments": ...} in any order. Arguments may be absent, or in a string. */
bool json_read_envelope(const buf *object, buf *name, buf *arguments);

/* Appends a Python literal of lists, tuples, dicts and scalars as JSON. Other text gives something that is
 * not. */
void json_from_python(cursor text, buf *out);

/* Appends `text` with each integer that 64 bits might not hold made a string. */
void json_quote_long_integers(cursor text, buf *out);
