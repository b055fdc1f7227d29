/* Regular expressions, as terms. */
#pragma once

#include "grammar/terms.h"

/* The texts that an ECMAScript pattern matches whole. Errors name `keyword`. */
term regex_parse(grammar_builder *b, text_span pattern, const char *keyword);

/* The strings of a format. One that is not known allows any. */
term regex_of_format(grammar_builder *b, const char *format);
