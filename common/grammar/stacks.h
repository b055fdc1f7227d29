/* The stacks of a pushdown automaton. They are interned, so they share their tails, and each has a higher
 * number than its tail. Numbers depend on the order of first use, so no result may depend on them. */
#pragma once

#include "grammar/rules.h"

enum { EMPTY_STACK = 0 };

/* The top of a stack: a place in a rule. */
typedef struct {
    int32_t rule, at, below;
} frame;

typedef struct {
    frame top;
    int32_t depth;
    uint32_t shape; /* a hash of all but the counts of which one can be better than another; 0 without any */

    /* For the automaton: where this stack alone leads, once known, and the last pass that came by. */
    uint32_t settled_edge;
    uint64_t last_pass;
} stack_entry;

typedef struct {
    const grammar_rules *grammar;
    VEC(stack_entry) entries; /* by stack */
    int32_t *slots;           /* a hash table of those; the empty stack marks a free slot */
    size_t n_slots;
    uint64_t seed;
    VEC(uint64_t) by_shape;
} stack_table;

/* `t` is zeroed, and `grammar` outlives it. */
void stack_table_init(stack_table *t, const grammar_rules *grammar);
void stack_table_free(stack_table *t);

int32_t stack_of(stack_table *t, frame top);

static inline frame stack_top(const stack_table *t, int32_t stack)
{
    return t->entries.items[stack].top;
}

/* Drops stacks that differ from another only by worse counts of repeats (subsumption), which allows the same
 * texts and keeps patterns such as (\w+\s?){1,200} unambiguous. Returns the work, in frames. */
int64_t stacks_prune(stack_table *t, word_vec *stacks);

/* Appends the copies in `t` of some stacks of `other`. */
void stacks_import(stack_table *t, const stack_table *other, word_span stacks, word_vec *out);
