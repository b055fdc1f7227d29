#include <math.h>

#include "base/json_field.h"
#include "base/macros.h"
#include "grammar/regex.h"
#include "grammar/schema.h"

typedef struct {
    const char *name;
    type_set applies_to;
    bool refused;
} keyword_entry;

static const keyword_entry KEYWORDS[] = {
    {"minimum", TYPE_NUMBER, false},
    {"maximum", TYPE_NUMBER, false},
    {"exclusiveMinimum", TYPE_NUMBER, false},
    {"exclusiveMaximum", TYPE_NUMBER, false},
    {"multipleOf", TYPE_NUMBER, false},
    {"minLength", TYPE_STRING, false},
    {"maxLength", TYPE_STRING, false},
    {"pattern", TYPE_STRING, false},
    {"format", TYPE_STRING, false},
    {"items", TYPE_ARRAY, false},
    {"prefixItems", TYPE_ARRAY, false},
    {"additionalItems", TYPE_ARRAY, false},
    {"minItems", TYPE_ARRAY, false},
    {"maxItems", TYPE_ARRAY, false},
    {"uniqueItems", TYPE_ARRAY, false},
    {"properties", TYPE_OBJECT, false},
    {"required", TYPE_OBJECT, false},
    {"additionalProperties", TYPE_OBJECT, false},
    {"propertyNames", TYPE_OBJECT, false},
    {"minProperties", TYPE_OBJECT, false},
    {"maxProperties", TYPE_OBJECT, false},
    {"patternProperties", TYPE_OBJECT, false},
    {"contains", .refused = true},
    {"unevaluatedItems", .refused = true},
    {"unevaluatedProperties", .refused = true},
    {"$dynamicRef", .refused = true},
    {"$recursiveRef", .refused = true},
};

static const struct {
    const char *name;
    type_set types;
} TYPES[] = {
    {"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_INTEGER}, {"number", TYPE_NUMBER},
    {"string", TYPE_STRING}, {"array", TYPE_ARRAY},     {"object", TYPE_OBJECT},
};

static const keyword_entry *find_keyword(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(KEYWORDS); i++)
        if (name[0] == KEYWORDS[i].name[0] && strcmp(name, KEYWORDS[i].name) == 0)
            return &KEYWORDS[i];
    return NULL;
}

type_set schema_check_keywords(const schema_compiler *c, const json_t *schema)
{
    type_set concerned = 0;
    const char *name;
    const json_t *value;
    if (!builder_spend(c->b, 16 + 4 * json_object_size(schema)))
        return 0;
    json_object_foreach((json_t *)schema, name, value)
    {
        const keyword_entry *keyword = json_is_null(value) ? NULL : find_keyword(name);
        if (keyword && keyword->refused)
            builder_fail(c->b, "\"%s\" is not supported", name);
        concerned |= keyword ? keyword->applies_to : 0;
    }
    return concerned;
}

static type_set named_type(const schema_compiler *c, const json_t *name)
{
    for (size_t i = 0; i < COUNT_OF(TYPES) && json_is_string(name); i++)
        if (strcmp(json_string_value(name), TYPES[i].name) == 0)
            return TYPES[i].types;
    builder_fail(c->b, "\"type\" must name null, boolean, integer, number, string, array or object");
    return 0;
}

type_set schema_allowed_types(const schema_compiler *c, const json_t *schema)
{
    const json_t *type = json_field(schema, "type");
    if (!json_is_array(type))
        return type ? named_type(c, type) : TYPE_ANY;
    type_set types = 0;
    for (size_t i = 0; i < json_array_size(type) && builder_spend(c->b, 1); i++)
        types |= named_type(c, json_array_get(type, i));
    return types;
}

type_set schema_type_of(const json_t *value)
{
    if (json_is_number(value))
        return json_number_value(value) == floor(json_number_value(value)) ? TYPE_INTEGER : TYPE_FRACTION;
    if (json_is_string(value))
        return TYPE_STRING;
    if (json_is_array(value))
        return TYPE_ARRAY;
    if (json_is_object(value))
        return TYPE_OBJECT;
    return json_is_null(value) ? TYPE_NULL : TYPE_BOOLEAN;
}

/* As JSON Schema compares: 1 equals 1.0. The parser has bounded the depth. */
static bool values_equal(const schema_compiler *c, const json_t *a, const json_t *b)
{
    if (a == b || !b || !builder_spend(c->b, 1 + json_string_length(a) / 64))
        return a == b;
    if (json_typeof(a) != json_typeof(b))
        return json_is_number(a) && json_is_number(b) && json_number_value(a) == json_number_value(b);
    if (json_array_size(a) != json_array_size(b) || json_object_size(a) != json_object_size(b))
        return false;
    const char *key;
    const json_t *item;
    for (size_t i = 0; (item = json_array_get(a, i)); i++)
        if (!values_equal(c, item, json_array_get(b, i)))
            return false;
    json_object_foreach((json_t *)a, key, item)
    {
        if (!builder_spend(c->b, strlen(key) / 16) || !values_equal(c, item, json_object_get(b, key)))
            return false;
    }
    return json_is_array(a) || json_is_object(a) || json_equal(a, b);
}

const json_t *schema_listed_value(const json_t *schema, size_t index)
{
    const json_t *only = json_object_get(schema, "const");
    return only ? (index ? NULL : only) : json_array_get(json_field(schema, "enum"), index);
}

bool schema_has_list(const json_t *schema)
{
    return json_object_get(schema, "const") || json_field(schema, "enum");
}

bool schema_lists(const schema_compiler *c, const json_t *schema, const json_t *value)
{
    const json_t *only = json_object_get(schema, "const"), *list = json_field(schema, "enum");
    bool found = !list;
    for (size_t i = 0; !found && i < json_array_size(list) && !c->b->failed; i++)
        found = values_equal(c, json_array_get(list, i), value);
    return found && (!only || values_equal(c, only, value));
}

term schema_pattern(const schema_compiler *c, text_span pattern, const char *keyword)
{
    term known = builder_recall(c->b, MEMO_PATTERN, (uintptr_t)pattern.data, 0);
    return known != NODE_UNSEEN ? known
                                : builder_remember(c->b, MEMO_PATTERN, (uintptr_t)pattern.data, 0,
                                                   term_search(c->b, regex_parse(c->b, pattern, keyword)));
}

static int count_of(const schema_compiler *c, const json_t *schema, const char *keyword, int absent)
{
    const json_t *count = json_field(schema, keyword);
    if (!count)
        return absent;
    if (schema_type_of(count) == TYPE_INTEGER && json_number_value(count) >= 0)
        return (int)fmin(json_number_value(count), GRAMMAR_UNBOUNDED);
    builder_fail(c->b, "\"%s\" must be a whole number, 0 or more", keyword);
    return absent;
}

count_range schema_count_range(const schema_compiler *c, const json_t *schema, const char *min,
                               const char *max)
{
    return (count_range){count_of(c, schema, min, 0), count_of(c, schema, max, GRAMMAR_UNBOUNDED)};
}

const json_t *schema_member(const schema_compiler *c, const json_t *schema, const char *keyword,
                            json_type type)
{
    const json_t *member = json_field(schema, keyword);
    if (!member || json_typeof(member) == type)
        return member;
    builder_fail(c->b, "\"%s\" must be %s", keyword,
                 type == JSON_OBJECT  ? "an object"
                 : type == JSON_ARRAY ? "a list"
                                      : "a string");
    return NULL;
}
