/* The ways in which models write tool calls, as data that the parser reads and grammars are built from:
 *
 *     opener (call_open NAME name_close ARGUMENTS call_close)+ closer
 *
 * ARGUMENTS is a JSON object or, with `key_open`, (key_open KEY key_close VALUE value_close)*. The white
 * space in these texts is what a model is made to write. The parser takes any, except in `opener` and
 * `value_close`. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* In a format's text: a line break that some of its models write and others do not. */
#define MAYBE_NEWLINE "\v"

typedef struct {
    const char *name;
    const char *token; /* the part of `opener` that its models have as one token; may be NULL */
    const char *opener, *call_open, *name_close, *call_close, *closer;
    const char *key_open, *key_close, *value_close;
    const char *json_key_close; /* stands for `key_close` before a value that is not raw text; may be NULL */
    bool padded_values;         /* a line break on each side of a value is not part of it */
    bool opens_each_call;       /* parallel calls each have an opener and a closer */
    bool json_envelope;         /* a whole call is one JSON object, whose members may come in any order */
    bool may_omit_opener;       /* `call_open` is distinct enough to start a call by itself */
    bool bare; /* `opener` is that object's own brace, so only a known tool at the reply's start is a call */
} tool_format;

extern const tool_format TOOL_FORMATS[];
extern const size_t N_TOOL_FORMATS;

/* NULL if there is none. */
const tool_format *tool_format_named(const char *name);

/* Whether this text is a part of the format's markup. */
bool tool_format_mentions(const tool_format *f, const char *text, size_t length);
