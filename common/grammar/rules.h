/* A finished grammar, checked and ready to run. Immutable.
 *
 * Its bytes are 32-bit words: the root's number, then each rule as its kind, a count, and that many words. */
#pragma once

#include "base/error.h"
#include "grammar/interner.h"

typedef enum {
    RULE_TEXT,      /* symbols: a byte, or FIRST_TOKEN_SYMBOL + a token */
    RULE_CHARS,     /* one character of a set */
    RULE_SEQUENCE,  /* rules */
    RULE_CHOICE,    /* rules */
    RULE_REPEAT,    /* see below */
    RULE_MACHINE,   /* see below */
    RULE_ANY_ORDER, /* see below */
    N_RULE_KINDS,
} rule_kind;

enum { REPEAT_ITEM, REPEAT_MIN, REPEAT_MAX, REPEAT_WORDS };

/* A DFA that starts in state 0 and takes at most MACHINE_LONGEST steps. Its edges follow, in order of their
 * states. EDGE_LEAST is the fewest steps to an exit along an edge, so that no text runs out of them. */
enum { MACHINE_STATES, MACHINE_LONGEST, MACHINE_EDGES, MACHINE_EXIT = -1 };
enum { EDGE_FROM, EDGE_RULE, EDGE_TO, EDGE_LEAST, EDGE_WORDS };

/* One or more of its members, with a separator between them. Each has a bit in the two sets. The witness is a
 * rule that is possible exactly if this one is. */
enum {
    ORDER_WITNESS,
    ORDER_SEPARATOR,
    ORDER_REQUIRED,
    ORDER_REPEATABLE,
    ORDER_MEMBERS,
    MAX_ORDER_MEMBERS = 30
};

enum { FIRST_TOKEN_SYMBOL = 256 };

typedef struct {
    word_span body;
    rule_kind kind;
    bool possible;  /* some text matches it */
    bool any_plain; /* each plain character matches it */
} grammar_rule;

typedef struct {
    int32_t *words;
    size_t n_bytes;
    VEC(grammar_rule) rules;
    int32_t root;
} grammar_rules;

/* Checks bytes that came from outside, in linear time. `g` is zeroed, and must be freed after a failure too.
 */
bool grammar_rules_load(grammar_rules *g, const void *bytes, size_t n_bytes, int vocab, error *err);
void grammar_rules_free(grammar_rules *g);
