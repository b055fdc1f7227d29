/* Python's two kinds of string formatting. */
#pragma once

#include "router/template/value.h"

/* `pattern % operand`. */
value format_percent(runtime *rt, value pattern, value operand);

/* `pattern.format(*positional, **keywords)`, without attributes or nested fields. */
value format_braces(runtime *rt, value pattern, value positional, value keywords);
