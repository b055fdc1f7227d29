/* Follows a grammar over the awkward vocabulary of the unit tests. */
#pragma once

#include "tests/fuzz/fuzz.h"

/* False if the schema is refused. */
bool build_grammar(const json_t *schema, buf *grammar);

typedef enum { WALK_REFUSED, WALK_STUCK, WALK_CUT, WALK_ENDED } walk_result;

/* Takes as much of `start` as it may and then random tokens, and appends their text. Checks that the masks
 * and the matcher agree on the way. */
walk_result walk(const buf *grammar, text_span start, buf *text);
