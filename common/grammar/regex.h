/* A schema's `pattern` and `format`, as the inside of a JSON string. */
#pragma once

#include "grammar/json_syntax.h"

/* Strings of these lengths in which ECMAScript would find the pattern. Errors name `keyword`. */
grammar_node regex_compile(grammar_builder *b, text_span pattern, count_range length, const char *keyword);

/* A pattern for strings of a format: "" if every string will do, and NULL for an unknown format. */
const char *regex_of_format(const char *format);
