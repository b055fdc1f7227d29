/* Python's string operations, which count code points and know Unicode's spaces and cases. */
#pragma once

#include "router/template/value.h"

/* Decodes the code point at byte *at, and moves past it. */
int32_t unicode_next(value string, size_t *at);

/* Decodes the code point before byte *at, and moves to its start. */
int32_t unicode_previous(value string, size_t *at);

size_t unicode_length(runtime *rt, value string);

/* The byte at which code point `index` starts, or the string's size. */
size_t unicode_offset(runtime *rt, value string, size_t index);

bool unicode_is_space(int32_t c);
bool unicode_is_letter(int32_t c);
bool unicode_is_digit(int32_t c);
bool unicode_is_lower(int32_t c);
bool unicode_is_upper(int32_t c);
bool unicode_is_printable(int32_t c);

/* As str.isupper, or else str.islower. */
bool unicode_has_only_case(runtime *rt, value string, bool upper);

enum { SIDE_LEFT = 1, SIDE_RIGHT = 2, SIDE_BOTH = 3 };

/* Strips white space unless `characters` is given. */
value unicode_strip(runtime *rt, value string, value characters, int sides);

typedef enum { CASE_LOWER, CASE_UPPER, CASE_CAPITALIZE, CASE_TITLE } letter_case;
value unicode_change_case(runtime *rt, value string, letter_case wanted);

/* The byte at which `part` first occurs from byte `from` on, or last occurs; else -1. */
int64_t unicode_find(runtime *rt, value string, value part, size_t from);
int64_t unicode_find_last(runtime *rt, value string, value part);

/* A negative `limit` replaces all. */
value unicode_replace(runtime *rt, value string, value old, value replacement, int64_t limit);

value unicode_split_lines(runtime *rt, value string, bool keep_ends);
