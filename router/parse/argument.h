/* One parameter that a model writes as bare text, on its way to being a member of a JSON object. Text that
 * can only be a string goes on as it comes; other values wait for their end, and keep their own spelling. */
#pragma once

#include "router/parse/cursor.h"
#include "router/parse/pieces.h"

typedef enum { WRITTEN_UNTYPED, WRITTEN_AS_TEXT, WRITTEN_AS_JSON } argument_mark;

/* Start from a zeroed one, which may be used again after argument_end. */
typedef struct {
    unsigned json_types; /* those for which the text is taken as JSON, if it is JSON */
    bool in_string;
    buf held, scratch;
} argument;

/* `types` are those that the schema allows. */
void argument_begin(argument *a, bool first, cursor key, unsigned types, argument_mark mark, pieces *out);
void argument_add(argument *a, cursor text, pieces *out);
void argument_end(argument *a, pieces *out);
void argument_free(argument *a);
