/* A finished grammar, checked and ready to run. Immutable.
 *
 * Its bytes are 32-bit words: the root's number, then each rule as its kind, a count, and that many words. */
#pragma once

#include "base/error.h"
#include "grammar/interner.h"

typedef enum {
    RULE_TEXT,     /* symbols: a byte, or FIRST_TOKEN_SYMBOL + a token */
    RULE_CHARS,    /* one character of a set */
    RULE_SEQUENCE, /* rules */
    RULE_CHOICE,   /* rules */
    RULE_REPEAT,   /* see below */
    N_RULE_KINDS,
} rule_kind;

enum { REPEAT_ITEM, REPEAT_MIN, REPEAT_MAX, REPEAT_WORDS };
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
