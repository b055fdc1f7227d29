/* Sets of Unicode characters, as sorted pairs of words (first, last), and their matching in UTF-8. */
#pragma once

#include <stdbool.h>

#include "grammar/interner.h"

enum { MAX_CODE = 0x10ffff, FIRST_SURROGATE = 0xd800, LAST_SURROGATE = 0xdfff };

/* The characters of running text, which most tokens consist of. No JSON string or common terminator minds
 * them, so masks can admit such tokens wholesale. */
extern const word_span PLAIN_CHARACTERS;

/* In any order; charset_tidy must follow. */
void charset_add(word_vec *set, int32_t first, int32_t last);

/* Sorts and merges, and drops surrogates. The functions below take tidy sets, and keep them so. */
void charset_tidy(word_vec *set);
bool charset_is_tidy(word_span set);

void charset_remove(word_vec *set, int32_t first, int32_t last);
void charset_negate(word_vec *set);
bool charset_holds(word_span set, int32_t first, int32_t last);
bool charset_includes(word_span set, word_span subset);

enum { CHARSET_REFUSED = -1, CHARSET_START = 0 };

/* Reads one more byte of a member. Returns the progress so far, which is CHARSET_START again once the
 * character is whole. Starts that may go on in the same ways give the same progress. */
int32_t charset_step(word_span set, int32_t progress, uint8_t byte);

typedef struct {
    int first, last;
} byte_range;

/* Narrows a range around `byte` to bytes that all take the same step. True if it had to try each. */
bool charset_narrow(word_span set, int32_t progress, uint8_t byte, byte_range *alike);
