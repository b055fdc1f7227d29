#include "router/parse/tool_grammar.h"

#include "base/macros.h"
#include "router/parse/schema_types.h"

enum { MAX_VALUES = 1 << 16, MAX_ALTERNATIVE_DEPTH = 8 };

/* What a list of parameters in bare text cannot be held to. */
static const char *const TEXT_KEYWORDS[] = {"pattern", "format", "minLength", "maxLength",
                                            "not",     "allOf",  "if",        NULL};
static const char *const OBJECT_KEYWORDS[] = {"anyOf",
                                              "oneOf",
                                              "allOf",
                                              "not",
                                              "if",
                                              "enum",
                                              "const",
                                              "minProperties",
                                              "maxProperties",
                                              "patternProperties",
                                              "propertyNames",
                                              "dependentRequired",
                                              "dependentSchemas",
                                              NULL};

typedef VEC(grammar_node) node_vec;

static grammar_node optional(tool_grammar *g, grammar_node node)
{
    return grammar_repeat(g->builder, node, 0, 1);
}

/* Frees `nodes`. */
static grammar_node join(tool_grammar *g, node_vec *nodes,
                         grammar_node (*combine)(grammar_builder *, const grammar_node *, size_t))
{
    grammar_node joined = combine(g->builder, nodes->items, nodes->count);
    vec_free(nodes);
    return joined;
}

static grammar_node markup(tool_grammar *g, const char *text)
{
    node_vec parts = {0};
    while (*text) {
        size_t length = strcspn(text, MAYBE_NEWLINE);
        char *part = xformat("%.*s", (int)length, text);
        vec_push(&parts, length ? grammar_markup(g->builder, part)
                                : optional(g, grammar_literal(g->builder, "\n", 1)));
        free(part);
        text += MAX(length, 1);
    }
    return join(g, &parts, grammar_sequence);
}

static grammar_node literal(tool_grammar *g, const json_t *string)
{
    return grammar_literal(g->builder, json_string_value(string), json_string_length(string));
}

/* Each of the next three is all that follows a parameter's key. */

static grammar_node fixed_value(tool_grammar *g, bool is_text, grammar_node value)
{
    const tool_format *f = g->format;
    grammar_node pad = markup(g, f->padded_values ? "\n" : "");
    grammar_node key_close = markup(g, is_text || !f->json_key_close ? f->key_close : f->json_key_close);
    return GRAMMAR_SEQUENCE(g->builder, key_close, pad, value, pad, markup(g, f->value_close));
}

static grammar_node text_value(tool_grammar *g)
{
    const tool_format *f = g->format;
    return GRAMMAR_SEQUENCE(g->builder, markup(g, f->key_close), markup(g, f->padded_values ? "\n" : ""),
                            grammar_text_until(g->builder, f->value_close));
}

static grammar_node constant_value(tool_grammar *g, const json_t *value)
{
    if (json_is_string(value))
        return fixed_value(g, true, literal(g, value));
    char *text = json_dumps(value, JSON_ENCODE_ANY);
    CHECK(text);
    grammar_node node = fixed_value(g, false, grammar_literal(g->builder, text, strlen(text)));
    free(text);
    return node;
}

/* `keywords` ends with NULL. */
static void refuse(tool_grammar *g, const json_t *schema, const char *const *keywords)
{
    for (; *keywords && g->strict; keywords++)
        if (json_object_get(schema, *keywords))
            g->refused_keyword = *keywords;
}

/* Strings are bare text, so each alternative that allows one is taken apart. The others are JSON. */
static grammar_node value_of(tool_grammar *g, const json_t *given, const json_t *document, int depth)
{
    const json_t *schema = schema_resolve(given, document);
    unsigned types = schema_types(schema, document);
    if (++g->n_values > MAX_VALUES || depth > MAX_ALTERNATIVE_DEPTH) {
        g->refused_keyword = "anyOf";
        return grammar_choice(g->builder, NULL, 0);
    }
    if (!(types & KIND_STRING) || (given && !json_is_object(schema)))
        return fixed_value(g, false, grammar_json_schema(g->builder, given, document));
    const json_t *constant = json_object_get(schema, "const"), *constants = json_object_get(schema, "enum");
    const json_t *options = json_object_get(schema, json_object_get(schema, "anyOf") ? "anyOf" : "oneOf");
    node_vec values = {0};
    refuse(g, schema, TEXT_KEYWORDS);
    if (constant)
        return constant_value(g, constant);
    for (size_t i = 0; i < json_array_size(constants); i++)
        vec_push(&values, constant_value(g, json_array_get(constants, i)));
    for (size_t i = 0; !constants && i < json_array_size(options); i++)
        vec_push(&values, value_of(g, json_array_get(options, i), document, depth + 1));
    if (!constants && !options) {
        vec_push(&values, text_value(g));
        if (g->format->json_key_close && types != KIND_STRING)
            vec_push(&values, fixed_value(g, false, grammar_json_schema(g->builder, given, document)));
    }
    return join(g, &values, grammar_choice);
}

static grammar_node any_parameters(tool_grammar *g)
{
    const tool_format *f = g->format;
    grammar_builder *b = g->builder;
    static const char LETTERS[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.$";
    node_vec letters = {0};
    for (const char *letter = LETTERS; *letter; letter++)
        vec_push(&letters, grammar_literal(b, letter, 1));
    grammar_node key = grammar_repeat(b, join(g, &letters, grammar_choice), 1, 64);
    grammar_node parameter = GRAMMAR_SEQUENCE(b, markup(g, f->key_open), key, value_of(g, NULL, NULL, 0));
    return grammar_repeat(b, parameter, 0, GRAMMAR_UNBOUNDED);
}

static json_t *set_of(const json_t *strings)
{
    json_t *set = json_object();
    for (size_t i = 0; i < json_array_size(strings); i++)
        json_object_set_new(set, json_string_value(json_array_get(strings, i)), json_true());
    return set;
}

/* In the schema's order. */
static grammar_node listed_parameters(tool_grammar *g, const json_t *document)
{
    const json_t *schema = schema_resolve(document, document);
    json_t *required = set_of(json_object_get(schema, "required")), *member;
    const char *key;
    node_vec parameters = {0};
    refuse(g, schema, OBJECT_KEYWORDS);
    json_object_foreach(json_object_get(schema, "properties"), key, member)
    {
        grammar_node parameter =
            GRAMMAR_SEQUENCE(g->builder, markup(g, g->format->key_open),
                             grammar_literal(g->builder, key, strlen(key)), value_of(g, member, document, 0));
        vec_push(&parameters, json_object_del(required, key) == 0 ? parameter : optional(g, parameter));
    }
    if (json_object_size(required) && g->strict)
        g->refused_keyword = "required";
    json_decref(required);
    return join(g, &parameters, grammar_sequence);
}

/* A schema without `properties` says nothing of the keys, unless it forbids them all. */
static bool lists_keys(const json_t *document)
{
    const json_t *schema = schema_resolve(document, document);
    return json_object_size(json_object_get(schema, "properties")) ||
           json_is_false(json_object_get(schema, "additionalProperties"));
}

static grammar_node arguments_of(tool_grammar *g, const callable_tool *tool)
{
    const json_t *schema = tool->parameters;
    g->strict = tool->strict;
    if (!tool->unchecked && !schema)
        return markup(g, g->format->key_open ? "" : "{}");
    if (g->format->key_open)
        return tool->unchecked || (!tool->strict && !lists_keys(schema)) ? any_parameters(g)
                                                                         : listed_parameters(g, schema);
    return tool->unchecked || !json_object_size(schema) ? grammar_json_object(g->builder)
                                                        : grammar_json_schema(g->builder, schema, schema);
}

grammar_node tool_grammar_calls(tool_grammar *g, const callable_tool *tools, size_t n_tools, bool single)
{
    const tool_format *f = g->format;
    grammar_builder *b = g->builder;
    grammar_node name_close = markup(g, f->name_close), closer = markup(g, f->closer);
    node_vec named = {0};
    for (size_t i = 0; i < n_tools; i++)
        vec_push(&named,
                 GRAMMAR_SEQUENCE(b, literal(g, tools[i].name), name_close, arguments_of(g, &tools[i])));
    grammar_node call = GRAMMAR_SEQUENCE(b, markup(g, f->call_open), join(g, &named, grammar_choice),
                                         markup(g, f->call_close));
    grammar_node next =
        f->opens_each_call ? GRAMMAR_SEQUENCE(b, closer, markup(g, MAYBE_NEWLINE), markup(g, f->opener), call)
                           : call;
    return GRAMMAR_SEQUENCE(b, call, grammar_repeat(b, next, 0, single ? 0 : GRAMMAR_UNBOUNDED), closer);
}
