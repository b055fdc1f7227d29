/* The keywords of arrays and objects. */
#include "base/json_field.h"
#include "base/macros.h"
#include "grammar/schema.h"

grammar_node schema_array(const schema_compiler *c, const json_t *schema)
{
    grammar_builder *b = c->b;
    count_range count = schema_count_range(c, schema, "minItems", "maxItems");
    const json_t *prefix = schema_member(c, schema, "prefixItems", JSON_ARRAY),
                 *items = json_field(schema, "items");
    if (json_is_true(json_field(schema, "uniqueItems")) && count.max > 1)
        return builder_fail(b, "\"uniqueItems\" is not supported");
    if (!prefix && json_is_array(items)) { /* a tuple, as older drafts write it */
        prefix = items;
        items = json_field(schema, "additionalItems");
    }
    grammar_node item = schema_compile(c, items), comma = syntax_separator(b, ",");
    int n_prefix = (int)MIN(json_array_size(prefix), (size_t)count.max);
    if (!n_prefix)
        return syntax_list(b, "[]", item, count);
    grammar_node rest = grammar_repeat(b, GRAMMAR_SEQUENCE(b, comma, item), MAX(count.min - n_prefix, 0),
                                       count.max == GRAMMAR_UNBOUNDED ? count.max : count.max - n_prefix);
    for (int i = n_prefix - 1; i >= 0 && !b->failed; i--) {
        rest =
            GRAMMAR_SEQUENCE(b, i ? comma : NODE_EMPTY, schema_compile(c, json_array_get(prefix, i)), rest);
        if (i && i >= count.min)
            rest = builder_optional(b, rest);
    }
    return syntax_enclosed(b, "[]", rest, count.min == 0);
}

typedef struct {
    text_span name;
    grammar_node value;
    bool required;
} property;

typedef VEC(property) property_vec;

/* The declared properties in their order, then those that are only required. */
static void list_properties(const schema_compiler *c, const json_t *schema, property_vec *out)
{
    const json_t *declared = schema_member(c, schema, "properties", JSON_OBJECT), *value;
    const json_t *required = schema_member(c, schema, "required", JSON_ARRAY);
    json_t *missing = json_object();
    for (size_t i = 0;
         (value = json_array_get(required, i)) && builder_spend(c->b, 16 + json_string_length(value)); i++) {
        if (json_is_string(value))
            json_object_setn(missing, json_string_value(value), json_string_length(value), (json_t *)value);
        else
            builder_fail(c->b, "\"required\" must be a list of strings");
    }
    text_span name;
    json_object_keylen_foreach((json_t *)declared, name.data, name.length, value)
    {
        if (!builder_spend(c->b, 8))
            break;
        bool is_required = json_object_deln(missing, name.data, name.length) == 0;
        vec_push(out, (property){name, schema_compile(c, value), is_required});
    }
    json_object_foreach(missing, name.data, value)
        vec_push(out, (property){{json_string_value(value), json_string_length(value)},
                                 schema_compile(c, json_field(schema, "additionalProperties")),
                                 true});
    json_decref(missing);
}

/* An object with no named properties. */
static grammar_node compile_map(const schema_compiler *c, const json_t *schema, grammar_node value,
                                count_range count)
{
    if (count.min > 1) /* A key could come twice. */
        return builder_fail(c->b, "\"minProperties\" is not supported above 1");
    json_t *string = json_pack("{ss}", "type", "string");
    json_array_append_new(c->b->merged, string);
    grammar_node key = schema_compile(c, schema_merge(c, json_field(schema, "propertyNames"), string, ""));
    return syntax_list(c->b, "{}", syntax_member(c->b, key, value), count);
}

static void check_record(const schema_compiler *c, const json_t *schema, const property_vec *properties,
                         count_range count, bool open)
{
    int n_required = 0;
    for (size_t i = 0; i < properties->count; i++)
        n_required += properties->items[i].required;
    const char *refused = NULL;
    if (count.min > n_required)
        refused = "minProperties";
    if (count.max < (open ? GRAMMAR_UNBOUNDED : (int)properties->count))
        refused = "maxProperties";
    if (json_field(schema, "propertyNames"))
        refused = "propertyNames";
    if (refused)
        builder_fail(c->b, "\"%s\" is not supported together with named properties", refused);
}

/* From just after a key's opening quote. Keys share that quote, so that whitespace is not read once for each.
 */
static grammar_node member_rest(grammar_builder *b, grammar_node name, grammar_node value)
{
    return syntax_member(b, GRAMMAR_SEQUENCE(b, name, builder_text(b, "\"")), value);
}

static grammar_node compile_record(grammar_builder *b, const property_vec *properties,
                                   grammar_node extra_value)
{
    grammar_node quote = builder_text(b, "\""),
                 next_key = GRAMMAR_SEQUENCE(b, syntax_separator(b, ","), quote);
    grammar_node members = NODE_NOTHING; /* one or more, from some property on */
    if (extra_value != NODE_NOTHING) {
        text_list names = {0};
        for (size_t i = 0; i < properties->count; i++)
            vec_push(&names, properties->items[i].name);
        grammar_node extra = member_rest(b, syntax_take_other_text(b, &names), extra_value);
        members = GRAMMAR_SEQUENCE(b, extra, builder_any_number(b, GRAMMAR_SEQUENCE(b, next_key, extra)));
    }
    bool may_stop = true;
    for (size_t i = properties->count; i-- > 0 && !b->failed;) {
        const property *each = &properties->items[i];
        grammar_node after = GRAMMAR_SEQUENCE(b, next_key, members);
        grammar_node with = GRAMMAR_SEQUENCE(b, member_rest(b, syntax_escaped(b, each->name), each->value),
                                             may_stop ? builder_optional(b, after) : after);
        members = each->required ? with : GRAMMAR_CHOICE(b, with, members);
        may_stop &= !each->required;
    }
    return syntax_enclosed(b, "{}", GRAMMAR_SEQUENCE(b, quote, members), may_stop);
}

grammar_node schema_object(const schema_compiler *c, const json_t *schema)
{
    count_range count = schema_count_range(c, schema, "minProperties", "maxProperties");
    const json_t *additional = json_field(schema, "additionalProperties");
    /* Other properties would be valid, but whoever lists some does not want a model to invent more. */
    bool closed = !additional && json_object_size(json_field(schema, "properties"));
    grammar_node extra_value = closed ? NODE_NOTHING : schema_compile(c, additional), node;
    property_vec properties = {0};
    list_properties(c, schema, &properties);
    if (properties.count) {
        check_record(c, schema, &properties, count, extra_value != NODE_NOTHING);
        node = compile_record(c->b, &properties, extra_value);
    } else {
        node = compile_map(c, schema, extra_value, count);
    }
    vec_free(&properties);
    return node;
}
