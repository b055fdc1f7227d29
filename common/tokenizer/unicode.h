/* Characters as `tokenizers` sees them. Its regex engine follows Unicode 16, its digits Unicode 17 and its
 * normalisers Unicode 9; the tables bridge the gaps from there to PCRE2 and utf8proc. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/buf.h"

typedef struct {
    int32_t first, last;
    int32_t stand_in; /* in unicode_stand_ins only */
} unicode_range;

typedef struct {
    const unicode_range *ranges; /* sorted */
    size_t count;
} unicode_table;

extern const unicode_table unicode_stand_ins, unicode_digits, unicode_punctuation, unicode_unnormalized;

typedef struct {
    const char *data;
    size_t length;
} text_span;

/* NFD is {false, false}. */
typedef struct {
    bool compatibility, composed;
} normal_form;

const unicode_range *unicode_lookup(const unicode_table *table, int32_t code);

/* The length of the longest prefix that is UTF-8. The functions below take valid text only. */
size_t unicode_valid_length(text_span text);

/* The code point at, or before, byte `*at`, which moves over it. */
int32_t span_next(text_span text, size_t *at);
int32_t span_previous(text_span text, size_t *at);

bool unicode_is_white(int32_t code);
bool unicode_is_word(int32_t code);

/* These two return `text` itself or a copy in `storage`, which must not be where `text` lies. */

/* Replaces each character that PCRE2 would put in the wrong class by one of the right class and the same
 * length, so that offsets carry over. */
text_span unicode_for_matching(text_span text, buf *storage);
text_span unicode_normalize(text_span text, normal_form form, buf *storage);
