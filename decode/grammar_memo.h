/* The last grammar from each router, which that router does not send again. A zeroed memo is empty. */
#pragma once

#include <stdbool.h>

#include "base/vec.h"
#include "baton.pb-c.h"

typedef VEC(struct kept_grammar) grammar_memo;

void grammar_memo_free(grammar_memo *memo);

/* Keeps the grammar of `*constraint`, which may be NULL. If that has only a digest, it points `*constraint`
 * at `storage` instead, which has the grammar until the next call. False if the memo lacks it. */
bool grammar_memo_complete(grammar_memo *memo, uint32_t link, Wire__Constraint **constraint,
                           Wire__Constraint *storage);
