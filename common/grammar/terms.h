/* Regular languages over characters, for this folder. Unlike grammar nodes they can be intersected and
 * negated. Equal terms are one number. They belong to a builder, and are TERM_NOTHING once it has failed. */
#pragma once

#include "grammar/json_syntax.h"

typedef int32_t term;

enum { TERM_NOTHING, TERM_EMPTY, TERM_ANY_CHARACTER, TERM_ANYTHING, TERM_START, TERM_END };

typedef enum {
    KIND_OF_CHARS,     /* a tidy set */
    KIND_OF_SEQUENCE,  /* terms */
    KIND_OF_CHOICE,    /* terms, in order */
    KIND_OF_REPEAT,    /* as RULE_REPEAT */
    KIND_OF_AHEAD,     /* no text, where all the rest of the text matches one term */
    KIND_OF_NOT_AHEAD, /* or does not */
    KIND_OF_START,     /* no text, before the first character */
    KIND_OF_MULTIPLE,  /* see below */
} term_kind;

/* The rest of a decimal number that, times 10 to the power of PLACES, divides by MODULUS. It needs at least
 * WAIT more digits, so RESIDUE keeps only what those will not shift out. */
enum {
    MULTIPLE_MODULUS,
    MULTIPLE_RESIDUE,
    MULTIPLE_WAIT,
    MULTIPLE_PLACES,
    MULTIPLE_IN_FRACTION,
    MULTIPLE_WORDS
};

typedef struct term_facts {
    term_kind kind;
    count_range length;
    bool needs_machine; /* it holds a kind that no rule has */
} term_facts;

/* terms.c */

void terms_begin(grammar_builder *b);

static inline term_facts term_about(const grammar_builder *b, term t)
{
    return b->term_facts.items[t];
}

/* A copy of its words, which the caller frees. */
word_vec term_body(const grammar_builder *b, term t);

/* These free the list. */
term term_take_chars(grammar_builder *b, word_vec *tidy_set);
term term_take_sequence(grammar_builder *b, word_vec *parts);
term term_take_choice(grammar_builder *b, word_vec *options);

term term_then(grammar_builder *b, term first, term second);
term term_or(grammar_builder *b, term one, term other);
term term_repeat(grammar_builder *b, term item, int min, int max);
term term_ahead(grammar_builder *b, term rest, bool wanted);
term term_literal(grammar_builder *b, text_span text);
term term_multiple(grammar_builder *b, const int32_t words[MULTIPLE_WORDS]);

/* These two are for whole texts. */
term term_both(grammar_builder *b, term one, term other);
term term_not(grammar_builder *b, term t);

/* The texts in which `pattern` is found. */
term term_search(grammar_builder *b, term pattern);

/* Of a node that has neither tokens nor recursion, and whose literals are ASCII. */
term term_of_node(grammar_builder *b, grammar_node node);

/* derivative.c. `first` says that no character has been read. */

/* What may follow a character: Brzozowski's derivative. */
term term_after(grammar_builder *b, term t, int32_t code, bool first);
bool term_may_end(grammar_builder *b, term t, bool first);
bool term_matches(grammar_builder *b, term t, text_span text);

/* machine.c */

typedef enum { SPELT_BARE, SPELT_IN_JSON_STRING } spelling;

/* The term's texts of these lengths. */
grammar_node term_grammar(grammar_builder *b, term t, count_range length, spelling how);
