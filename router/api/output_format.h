/* The form that a request demands of a reply's content, in OpenAI's, vLLM's or SGLang's spelling. */
#pragma once

#include "baton.pb-c.h"
#include "grammar/grammar.h"
#include "router/api/served_model.h"

typedef enum {
    OUTPUT_FREE,
    OUTPUT_OBJECT,
    OUTPUT_SCHEMA,
    OUTPUT_WITHOUT_WORDS,
    OUTPUT_CHOICE,
    OUTPUT_REGEX,
    OUTPUT_EBNF,
    OUTPUT_TOKENS, /* It holds in the reasoning too. */
} output_kind;

typedef struct {
    output_kind kind;
    json_t *value;  /* the schema, the list of strings or the text */
    char param[64]; /* the field that holds it */

    token_vec tokens;
    int32_t withheld_end; /* an end token if the list has none, or -1 */
} output_format;

/* Free `out` even after a failure. */
bool output_format_read(const served_model *m, const fields *request, const Wire__Sampling *sampling,
                        output_format *out);
void output_format_free(output_format *format);

/* Whether line breaks at the content's start would count against it. */
static inline bool output_format_is_exact(const output_format *format)
{
    return format->kind >= OUTPUT_CHOICE;
}

/* For any kind but OUTPUT_FREE. */
grammar_node output_format_grammar(const output_format *format, grammar_builder *b);
