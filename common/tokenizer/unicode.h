/* Characters as `tokenizers` sees them. Its regex engine follows Unicode 16, its digits Unicode 17 and its
 * normalisers Unicode 9; the tables bridge the gaps from there to PCRE2 and utf8proc. */
#pragma once

#include "base/utf8.h"

typedef struct {
    int32_t first, last;
    int32_t stand_in; /* in unicode_stand_ins only */
} unicode_range;

typedef struct {
    const unicode_range *ranges; /* sorted */
    size_t count;
} unicode_table;

extern const unicode_table unicode_stand_ins, unicode_digits, unicode_punctuation, unicode_unnormalized;

/* NFD is {false, false}. */
typedef struct {
    bool compatibility, composed;
} normal_form;

const unicode_range *unicode_lookup(const unicode_table *table, int32_t code);

bool unicode_is_white(int32_t code);
bool unicode_is_word(int32_t code);

/* These two take valid text, and return `text` itself or a copy in `storage`, which must not be where `text`
 * lies. */

/* Replaces each character that PCRE2 would put in the wrong class by one of the right class and the same
 * length, so that offsets carry over. */
text_span unicode_for_matching(text_span text, buf *storage);
text_span unicode_normalize(text_span text, normal_form form, buf *storage);
