/* Grammars for tool calls that a model must write, or must write correctly. */
#pragma once

#include "grammar/grammar.h"
#include "router/parse/tool_format.h"

typedef struct {
    const json_t *name;       /* a string */
    const json_t *parameters; /* a schema, or NULL for a tool that takes none */
    size_t index;             /* in the request's list */
    bool strict;
    bool unchecked; /* its arguments may be any */
} callable_tool;

typedef struct {
    grammar_builder *builder;
    const tool_format *format;
} tool_grammar;

/* One call or, unless `single`, several; from just after the first opener. */
grammar_node tool_grammar_calls(tool_grammar *g, const callable_tool *tools, size_t n_tools, bool single);
