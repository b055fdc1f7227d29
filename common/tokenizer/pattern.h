/* Oniguruma's regular expressions, which tokenizer.json holds, run by PCRE2. */
#pragma once

#include "base/error.h"
#include "tokenizer/unicode.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* Refuses syntax that the two engines read differently. Free the result with pcre2_code_free. */
pcre2_code *pattern_compile(text_span source, error *err);

/* One thread's memory for searching. A zeroed one is ready. */
typedef struct {
    pcre2_match_data *match;
    pcre2_match_context *limits;
    buf storage;
    text_span text;
} pattern_search;

/* `text` is valid UTF-8, and outlives the calls to pattern_search_next. */
void pattern_search_start(pattern_search *search, text_span text);

/* Finds the first match from byte `from` on. Without one, `*start` is SIZE_MAX. */
bool pattern_search_next(pattern_search *search, const pcre2_code *pattern, size_t from, size_t *start,
                         size_t *end, error *err);

void pattern_search_free(pattern_search *search);
