/* The form that a request demands of a reply's content, in OpenAI's spelling or one of vLLM's. */
#pragma once

#include "grammar/grammar.h"
#include "router/api/fields.h"

typedef enum { OUTPUT_FREE, OUTPUT_OBJECT, OUTPUT_SCHEMA, OUTPUT_CHOICE } output_kind;

typedef struct {
    output_kind kind;
    json_t *value;  /* the schema or the list of strings */
    char param[64]; /* the field that holds it */
} output_format;

/* Release `out->value` even after a failure. */
bool output_format_read(const fields *request, output_format *out);

/* For any kind but OUTPUT_FREE. */
grammar_node output_format_grammar(const output_format *format, grammar_builder *b);
