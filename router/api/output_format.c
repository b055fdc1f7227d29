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

static bool read_choices(const fields *f, const char *key, output_format *out)
{
    const json_t *list;
    if (!field_list(f, key, &list))
        return false;
    if (!json_array_size(list))
        return true;
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!json_is_string(json_array_get(list, i)))
            return FIELD_FAIL(f, key, "must be a list of strings");
    if (!demand(f, key, OUTPUT_CHOICE, out))
        return false;
    out->value = json_incref((json_t *)list);
    return true;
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
    static const char *const REFUSED[] = {"regex", "grammar", "structural_tag", "whitespace_pattern"};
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
    return read_schema(&options, "json", out) && read_choices(&options, "choice", out) &&
           (!any_object || demand(&options, "json_object", OUTPUT_OBJECT, out));
}

bool output_format_read(const fields *request, output_format *out)
{
    return read_response_format(request, out) && read_structured_outputs(request, out) &&
           read_schema(request, "guided_json", out) && read_schema(request, "json_schema", out) &&
           read_choices(request, "guided_choice", out);
}

grammar_node output_format_grammar(const output_format *format, grammar_builder *b)
{
    if (format->kind == OUTPUT_CHOICE)
        return grammar_string_choice(b, format->value);
    return format->kind == OUTPUT_OBJECT ? grammar_json_object(b)
                                         : grammar_json_schema(b, format->value, format->value);
}
