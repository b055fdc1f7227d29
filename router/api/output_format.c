#include "router/api/output_format.h"

#include <stdio.h>

#include "base/macros.h"
#include "router/api/json_cost.h"

static bool demand(const fields *f, const char *key, output_kind kind, output_format *out)
{
    if (out->kind != OUTPUT_FREE)
        return FIELD_FAIL(f, key, "cannot go with %s", out->param);
    out->kind = kind;
    snprintf(out->param, sizeof out->param, "%.32s%.24s", f->path, key);
    return true;
}

/* vLLM takes a schema as JSON text too. */
static bool read_schema(const fields *f, const char *key, output_format *out)
{
    const json_t *given = json_field(f->object, key);
    if (!given || json_is_text(given, ""))
        return true;
    if (!demand(f, key, OUTPUT_SCHEMA, out))
        return false;
    out->value = json_is_string(given)
                     ? json_load_charged(json_string_value(given), json_string_length(given), 0, NULL)
                     : json_incref((json_t *)given);
    return json_is_object(out->value) || json_is_true(out->value) ||
           FIELD_FAIL(f, key, "must be a JSON schema");
}

static bool read_strings(const fields *f, const char *key, output_kind kind, output_format *out)
{
    const json_t *list;
    if (!field_list(f, key, &list))
        return false;
    if (!json_array_size(list))
        return true;
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!json_is_string(json_array_get(list, i)) ||
            (kind == OUTPUT_WITHOUT_WORDS && !json_string_length(json_array_get(list, i))))
            return FIELD_FAIL(f, key, "must be a list of %s", kind == OUTPUT_CHOICE ? "strings" : "words");
    if (!demand(f, key, kind, out))
        return false;
    out->value = json_incref((json_t *)list);
    return true;
}

static bool read_text(const fields *f, const char *key, output_kind kind, output_format *out)
{
    const json_t *text = NULL;
    if (!field_string(f, key, &text) || (json_string_length(text) && !demand(f, key, kind, out)))
        return false;
    if (json_string_length(text))
        out->value = json_incref((json_t *)text);
    return true;
}

static bool read_tokens(const served_model *m, const fields *request, const Wire__Sampling *sampling,
                        output_format *out)
{
    enum { MAX_ALLOWED_TOKENS = 1024 };
    static const char KEY[] = "allowed_token_ids";
    const json_t *list;
    if (!field_list(request, KEY, &list))
        return false;
    if (json_array_size(list) > MAX_ALLOWED_TOKENS)
        return FIELD_FAIL(request, KEY, "may hold at most %d tokens", MAX_ALLOWED_TOKENS);
    if (!field_tokens(request, KEY, list, m->config.vocab, &out->tokens))
        return false;
    out->withheld_end = sampling->n_stop_tokens ? sampling->stop_tokens[0] : -1;
    for (size_t i = 0; i < out->tokens.count; i++)
        for (size_t stop = 0; stop < sampling->n_stop_tokens; stop++)
            if (out->tokens.items[i] == sampling->stop_tokens[stop])
                out->withheld_end = -1;
    return !out->tokens.count || demand(request, KEY, OUTPUT_TOKENS, out);
}

static bool read_response_format(const fields *request, output_format *out)
{
    fields format, described;
    if (!field_object(request, "response_format", &format) ||
        !field_object(&format, "json_schema", &described))
        return false;
    const json_t *type = json_field(format.object, "type");
    if (!format.object || json_is_text(type, "text"))
        return true;
    if (json_is_text(type, "json_schema") && !described.object)
        return FIELD_FAIL(&format, "json_schema", "must be an object");
    if (json_is_text(type, "json_schema") && json_field(described.object, "schema"))
        return read_schema(&described, "schema", out);
    if (json_is_text(type, "json_schema") || json_is_text(type, "json_object"))
        return demand(request, "response_format", OUTPUT_OBJECT, out);
    return FIELD_FAIL(&format, "type", "must be text, json_object or json_schema");
}

static bool read_structured_outputs(const fields *request, output_format *out)
{
    static const char *const REFUSED[] = {"structural_tag", "whitespace_pattern"};
    fields options;
    bool any_object = false;
    if (!field_object(request, "structured_outputs", &options) ||
        !field_flag(&options, "json_object", &any_object))
        return false;
    for (size_t i = 0; i < COUNT_OF(REFUSED); i++) {
        if (json_field(options.object, REFUSED[i])) {
            field_fail(&options, REFUSED[i], "is not supported");
            request->err->code = "unsupported_parameter";
            return false;
        }
    }
    return read_schema(&options, "json", out) && read_strings(&options, "choice", OUTPUT_CHOICE, out) &&
           read_text(&options, "regex", OUTPUT_REGEX, out) &&
           read_text(&options, "grammar", OUTPUT_EBNF, out) &&
           (!any_object || demand(&options, "json_object", OUTPUT_OBJECT, out));
}

bool output_format_read(const served_model *m, const fields *request, const Wire__Sampling *sampling,
                        output_format *out)
{
    return read_response_format(request, out) && read_structured_outputs(request, out) &&
           read_schema(request, "guided_json", out) && read_schema(request, "json_schema", out) &&
           read_strings(request, "guided_choice", OUTPUT_CHOICE, out) &&
           read_text(request, "guided_regex", OUTPUT_REGEX, out) &&
           read_text(request, "regex", OUTPUT_REGEX, out) &&
           read_text(request, "guided_grammar", OUTPUT_EBNF, out) &&
           read_text(request, "ebnf", OUTPUT_EBNF, out) && read_text(request, "grammar", OUTPUT_EBNF, out) &&
           read_strings(request, "bad_words", OUTPUT_WITHOUT_WORDS, out) &&
           read_tokens(m, request, sampling, out);
}

void output_format_free(output_format *format)
{
    json_decref(format->value);
    vec_free(&format->tokens);
}

/* An end token is drawn only where the text is complete, so a text that needs one never ends. */
static grammar_node listed_tokens(const output_format *format, grammar_builder *b)
{
    grammar_node any = grammar_token_choice(b, format->tokens.items, format->tokens.count);
    any = grammar_repeat(b, any, 0, GRAMMAR_UNBOUNDED);
    return format->withheld_end < 0
               ? any
               : GRAMMAR_SEQUENCE(b, any, grammar_token_choice(b, &format->withheld_end, 1));
}

grammar_node output_format_grammar(const output_format *format, grammar_builder *b)
{
    const json_t *value = format->value;
    switch (format->kind) {
    case OUTPUT_OBJECT:
        return grammar_json_object(b);
    case OUTPUT_WITHOUT_WORDS:
        return grammar_text_without_words(b, value);
    case OUTPUT_CHOICE:
        return grammar_string_choice(b, value);
    case OUTPUT_REGEX:
        return grammar_regex(b, json_string_value(value), json_string_length(value));
    case OUTPUT_EBNF:
        return grammar_ebnf(b, json_string_value(value), json_string_length(value));
    case OUTPUT_TOKENS:
        return listed_tokens(format, b);
    default:
        return grammar_json_schema(b, value, value);
    }
}
