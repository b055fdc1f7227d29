/* Choosing the rows that each token attends to, in bounded memory, for DeepSeek V3.2 and V4. */
#pragma once

#include "model/blocks/block.h"

typedef struct {
    select_rows_op op; /* for all the rows of a pass */
    size_t n_ranks;    /* that its scratch memory holds */
} selection;

/* With lists for `max_rows`, and a key for every `ratio` tokens. The caller adds the queries and weights. */
selection selection_load(const workspace *ws, int ratio, int max_rows);

/* For `n_rows` of the pass from `first_row` on, which gets the first list. `keys` has all rows' places. */
void selection_run(const selection *self, const workspace *ws, const batch *rows, paged_kv keys,
                   int first_row, int n_rows);
