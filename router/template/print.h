/* Values as text. The `print_` functions that return nothing add to the string under construction. */
#pragma once

#include "router/template/value.h"

/* Python's str() and repr(). */
void print_str(runtime *rt, value v);
void print_repr(runtime *rt, value v);
value print_to_string(runtime *rt, value v);

/* As markup, with HTML's special characters escaped unless it is markup already. */
value print_to_markup(runtime *rt, value v);

typedef struct {
    bool ascii_only, sort_keys;
    value indent; /* A string, or ABSENT for one line. */
    value item_separator, key_separator;
} json_style;

/* Python's json.dumps(). */
void print_json(runtime *rt, value v, const json_style *style);
