/* What sliding layers take from the pool. Beside each of its own pages, a sequence has `n_parts` more with
 * those layers' rows for the same tokens, which it gives back once its window has passed them. */
#pragma once

#include "base/macros.h"
#include "kv/page.h"

/* All zeros in a model without such layers. */
typedef struct {
    int n_parts;
    int reach; /* how many pages before its own a token may read */
} sliding_rule;

static inline int sliding_reach(int window)
{
    return CEIL_DIV(window - 1, PAGE_TOKENS);
}

/* The first of its own pages whose parts the tokens of page `index` read. */
static inline int sliding_first_read(sliding_rule rule, int index)
{
    return MAX(0, index - rule.reach);
}

/* The parts that end a hand-off of `n_pages`: those which its last token reads. */
static inline int sliding_count_listed(sliding_rule rule, int n_pages)
{
    return rule.n_parts * (n_pages - sliding_first_read(rule, n_pages - 1));
}

/* The pages of tokens for which a sequence keeps parts between steps: those that its latest token reads, and
 * one to grow into. */
static inline int sliding_span(sliding_rule rule)
{
    return rule.reach + 2;
}

/* All the pool's pages that a sequence of `n_tokens` needs, but for its state. */
static inline int sliding_pages_for(sliding_rule rule, int n_tokens)
{
    int n_pages = CEIL_DIV(n_tokens, PAGE_TOKENS);
    return n_pages + rule.n_parts * MIN(n_pages, sliding_span(rule));
}

/* The longest sequence that fits so many pages. */
static inline int sliding_tokens_in(sliding_rule rule, int n_pages)
{
    return PAGE_TOKENS * MAX(n_pages / (1 + rule.n_parts), n_pages - rule.n_parts * sliding_span(rule));
}
