/* Runs a grammar over bytes. A state is the set of all stacks that the text so far leaves open. States and
 * their transitions are worked out on first use and kept, so a known one costs a table look-up. */
#pragma once

#include "grammar/rules.h"

enum {
    STATE_UNKNOWN, /* in the table only */
    STATE_DEAD,
    AUTOMATON_MAX_STACKS = 4096, /* in one state */
};

typedef uint16_t automaton_state;

/* What one user may still spend on new transitions, in units of about a hash look-up. After a failure, every
 * transition that is not known yet leads to STATE_DEAD. */
typedef struct {
    int64_t credit;
    const char *failure;
} effort;

typedef struct {
    automaton_state next[256];
} transition_row;

typedef struct {
    const grammar_rules *grammar;
    VEC(struct stack_entry) entries; /* by stack */
    int32_t *slots;                  /* a hash table of those; the empty stack marks a free slot */
    size_t n_slots;
    uint64_t seed;
    interner states;
    VEC(transition_row) rows; /* by state */
    word_vec plain_reach;     /* by state: any text of this many plain characters may follow */
    uint64_t pass;
    word_vec pending, stacks;
} automaton;

/* `a` is zeroed, and `grammar` outlives it. */
void automaton_init(automaton *a, const grammar_rules *grammar);
void automaton_free(automaton *a);

automaton_state automaton_start(automaton *a, effort *e);
automaton_state automaton_explore(automaton *a, automaton_state from, uint8_t byte, effort *e);

static inline automaton_state automaton_step(automaton *a, automaton_state from, uint8_t byte, effort *e)
{
    automaton_state to = a->rows.items[from].next[byte];
    return to != STATE_UNKNOWN ? to : automaton_explore(a, from, byte, e);
}

/* Follows a token where the grammar names it, and joins that with `spelt`, where its bytes lead. */
automaton_state automaton_step_token(automaton *a, automaton_state from, int32_t token, automaton_state spelt,
                                     effort *e);

/* Sets the bit of each token that the grammar names next. */
void automaton_mark_tokens(const automaton *a, automaton_state state, uint32_t *mask);

bool automaton_may_end(const automaton *a, automaton_state state);
bool automaton_must_end(const automaton *a, automaton_state state);

/* A full automaton still has room for several masks. Its users then move to an empty one. */
bool automaton_is_full(const automaton *a);
automaton_state automaton_import(automaton *a, const automaton *other, automaton_state state, effort *e);
