/* A schema's types, and the keywords of strings, numbers and listed values. */
#include "grammar/schema.h"

#include <math.h>

#include "base/json_field.h"
#include "base/macros.h"
#include "grammar/regex.h"

enum { NODE_UNFINISHED = NODE_UNSEEN - 1 };

static long double exact_value(const json_t *number)
{
    return json_is_integer(number) ? (long double)json_integer_value(number) : json_real_value(number);
}

/* `inwards` is 1 for the lower bound, and -1 for the upper one. */
static number_bound bound_of(const schema_compiler *c, const json_t *schema, int inwards)
{
    static const char *const NAMES[2][2] = {{"maximum", "exclusiveMaximum"}, {"minimum", "exclusiveMinimum"}};
    number_bound bound = {.value = -inwards * INFINITY};
    for (int exclusive = 0; exclusive < 2; exclusive++) {
        const char *keyword = NAMES[inwards > 0][exclusive];
        const json_t *number = json_field(schema, keyword);
        if (number && !json_is_number(number))
            builder_fail(c->b, "\"%s\" must be a number", keyword);
        else if (number && inwards * exact_value(number) >= inwards * bound.value)
            bound = (number_bound){exact_value(number), exclusive};
    }
    return bound;
}

static grammar_node compile_number(const schema_compiler *c, const json_t *schema, type_set types)
{
    const json_t *step = json_field(schema, "multipleOf");
    if (step && json_number_value(step) != 1)
        return builder_fail(c->b, "\"multipleOf\" is not supported, unless it is 1");
    number_bound low = bound_of(c, schema, 1), high = bound_of(c, schema, -1);
    return types & TYPE_FRACTION && !step ? syntax_number(c->b, low, high) : syntax_integer(c->b, low, high);
}

static grammar_node string_content(const schema_compiler *c, const json_t *schema)
{
    count_range length = schema_count_range(c, schema, "minLength", "maxLength");
    const json_t *pattern = schema_member(c, schema, "pattern", JSON_STRING);
    const char *format = json_string_value(schema_member(c, schema, "format", JSON_STRING));
    const char *formatted = format ? regex_of_format(format) : "";
    if (!formatted)
        return builder_fail(c->b, "\"format\" is not supported with the value \"%.*s\"",
                            (int)utf8_valid_length((text_span){format, strnlen(format, 64)}), format);
    if (pattern && *formatted)
        return builder_fail(c->b, "\"pattern\" is not supported together with \"format\"");
    if (pattern)
        return regex_compile(c->b, (text_span){json_string_value(pattern), json_string_length(pattern)},
                             length, "pattern");
    if (!*formatted)
        return grammar_repeat(c->b, syntax_any_character(c->b), length.min, length.max);
    uint64_t lengths = (uint64_t)length.min << 32 | (uint32_t)length.max;
    grammar_node known = builder_recall(c->b, MEMO_FORMAT, (uintptr_t)formatted, lengths);
    if (known != NODE_UNSEEN)
        return known;
    return builder_remember(c->b, MEMO_FORMAT, (uintptr_t)formatted, lengths,
                            regex_compile(c->b, (text_span){formatted, strlen(formatted)}, length, "format"));
}

static bool within_bounds(const schema_compiler *c, const json_t *schema, const json_t *value)
{
    if (json_is_number(value)) {
        number_bound low = bound_of(c, schema, 1), high = bound_of(c, schema, -1);
        long double number = exact_value(value);
        return (low.exclusive ? number > low.value : number >= low.value) &&
               (high.exclusive ? number < high.value : number <= high.value);
    }
    if (!json_is_string(value))
        return true;
    count_range length = schema_count_range(c, schema, "minLength", "maxLength");
    int64_t n_characters =
        (int64_t)utf8_count_characters(json_string_value(value), json_string_length(value));
    return length.min <= n_characters && n_characters <= length.max;
}

/* Listed values are checked against types, bounds and lengths only. */
static grammar_node compile_listed(const schema_compiler *c, const json_t *schema, type_set concerned)
{
    const json_t *only = json_object_get(schema, "const"),
                 *list = schema_member(c, schema, "enum", JSON_ARRAY);
    type_set types = schema_allowed_types(c, schema), found = 0;
    VEC(const json_t *) values = {0};
    for (size_t i = 0; i < (list ? json_array_size(list) : 1); i++) {
        const json_t *value = list ? json_array_get(list, i) : only;
        if (!builder_spend(c->b, 8 + json_string_length(value)))
            break;
        if (schema_type_of(value) & types && (!only || schema_values_equal(c, value, only)) &&
            within_bounds(c, schema, value)) {
            vec_push(&values, value);
            found |= schema_type_of(value);
        }
    }
    const char *listing = only ? "const" : "enum";
    if (found & TYPE_STRING && json_field(schema, "pattern"))
        builder_fail(c->b, "\"pattern\" is not supported together with \"%s\"", listing);
    if (found & TYPE_NUMBER && json_field(schema, "multipleOf"))
        builder_fail(c->b, "\"multipleOf\" is not supported together with \"%s\"", listing);
    if (found & concerned & (TYPE_ARRAY | TYPE_OBJECT))
        builder_fail(c->b, "\"%s\" is not supported together with keywords for arrays or objects", listing);
    grammar_node node = syntax_values(c->b, values.items, values.count);
    vec_free(&values);
    return node;
}

static grammar_node compile_types(const schema_compiler *c, const json_t *schema, type_set types)
{
    grammar_builder *b = c->b;
    word_vec options = {0};
    if (types & TYPE_NULL)
        vec_push(&options, builder_text(b, "null"));
    if (types & TYPE_BOOLEAN)
        vec_push(&options, GRAMMAR_CHOICE(b, builder_text(b, "true"), builder_text(b, "false")));
    if (types & TYPE_NUMBER)
        vec_push(&options, compile_number(c, schema, types));
    if (types & TYPE_STRING)
        vec_push(&options, syntax_quoted(b, string_content(c, schema)));
    if (types & TYPE_ARRAY)
        vec_push(&options, schema_array(c, schema));
    if (types & TYPE_OBJECT)
        vec_push(&options, schema_object(c, schema));
    return builder_take_choice(b, &options);
}

static grammar_node compile_keywords(const schema_compiler *c, const json_t *schema)
{
    type_set concerned = schema_check_keywords(c, schema);
    const char *branching = schema_branching_keyword(schema);
    if (branching)
        return schema_branches(c, schema, branching);
    if (json_object_get(schema, "const") || json_field(schema, "enum"))
        return compile_listed(c, schema, concerned);
    if (json_field(schema, "type"))
        return compile_types(c, schema, schema_allowed_types(c, schema));
    /* Whoever lists properties without a type means an object. */
    return concerned ? compile_types(c, schema, concerned) : syntax_any_value(c->b);
}

grammar_node schema_compile(const schema_compiler *c, const json_t *schema)
{
    grammar_builder *b = c->b;
    if (!schema || json_is_boolean(schema))
        return json_is_false(schema) ? NODE_NOTHING : syntax_any_value(b);
    if (!json_is_object(schema))
        return builder_fail(b, "a schema must be an object, true or false");
    uintptr_t address = (uintptr_t)schema, document = (uintptr_t)c->document;
    grammar_node known = builder_recall(b, MEMO_SCHEMA, address, document);
    if (known == NODE_UNFINISHED)
        return builder_remember(b, MEMO_SCHEMA, address, document, builder_forward(b));
    if (known != NODE_UNSEEN)
        return known;
    if (!builder_descend(b))
        return NODE_NOTHING;
    builder_remember(b, MEMO_SCHEMA, address, document, NODE_UNFINISHED);
    grammar_node node = builder_ascend(b, compile_keywords(c, schema));
    grammar_node forward = builder_recall(b, MEMO_SCHEMA, address, document);
    if (forward != NODE_UNFINISHED)
        builder_define(b, forward, node);
    return builder_remember(b, MEMO_SCHEMA, address, document, node);
}

grammar_node grammar_json_schema(grammar_builder *b, const json_t *schema, const json_t *document)
{
    return schema_compile(&(schema_compiler){b, document}, schema);
}
