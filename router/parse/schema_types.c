#include "router/parse/schema_types.h"

#include <string.h>

#include "base/allowance.h"
#include "base/macros.h"

/* References can form cycles, and alternatives of references multiply. */
enum { MAX_HOPS = 16, MAX_VISITS = 256, MAX_POINTER_BYTES = 1024, ITEMS_PER_VISIT = 1024, NS_PER_ITEM = 8 };

static const json_t *look_up(const char *pointer, const json_t *document)
{
    if (strnlen(pointer, MAX_POINTER_BYTES) == MAX_POINTER_BYTES || *pointer++ != '#')
        return NULL;
    while (document && *pointer == '/') {
        size_t length = strcspn(++pointer, "/");
        document = json_object_getn(document, pointer, length);
        pointer += length;
    }
    return document;
}

const json_t *schema_resolve(const json_t *schema, const json_t *document)
{
    for (int hops = 0; hops < MAX_HOPS; hops++) {
        const char *pointer = json_string_value(json_object_get(schema, "$ref"));
        const json_t *all = json_object_get(schema, "allOf");
        if (pointer)
            schema = look_up(pointer, document);
        else if (json_array_size(all) == 1)
            schema = json_array_get(all, 0);
        else
            return schema;
    }
    return NULL;
}

const json_t *schema_of_member(const json_t *document, const char *key, size_t length)
{
    const json_t *object = schema_resolve(document, document);
    const json_t *member = json_object_getn(json_object_get(object, "properties"), key, length);
    return member ? member : json_object_get(object, "additionalProperties");
}

unsigned value_kind_of(const json_t *value)
{
    static const unsigned TYPES[] = {
        [JSON_OBJECT] = KIND_OBJECT,  [JSON_ARRAY] = KIND_ARRAY, [JSON_STRING] = KIND_STRING,
        [JSON_INTEGER] = KIND_NUMBER, [JSON_REAL] = KIND_NUMBER, [JSON_TRUE] = KIND_BOOLEAN,
        [JSON_FALSE] = KIND_BOOLEAN,  [JSON_NULL] = KIND_NULL};
    return TYPES[json_typeof(value)];
}

static unsigned type_named(const json_t *name)
{
    static const struct {
        const char *name;
        unsigned type;
    } NAMES[] = {{"string", KIND_STRING},   {"integer", KIND_NUMBER}, {"number", KIND_NUMBER},
                 {"boolean", KIND_BOOLEAN}, {"null", KIND_NULL},      {"array", KIND_ARRAY},
                 {"object", KIND_OBJECT}};
    for (size_t i = 0; i < COUNT_OF(NAMES) && json_is_string(name); i++)
        if (!strcmp(json_string_value(name), NAMES[i].name))
            return NAMES[i].type;
    return KIND_ANY;
}

static unsigned union_of(const json_t *list, unsigned (*type)(const json_t *item), int *n_visits)
{
    unsigned types = 0;
    *n_visits += (int)(json_array_size(list) / ITEMS_PER_VISIT);
    if (!allowance_spend(json_array_size(list) * NS_PER_ITEM))
        return KIND_ANY;
    for (size_t i = 0; i < json_array_size(list); i++)
        types |= type(json_array_get(list, i));
    return types ? types : KIND_ANY;
}

static unsigned types_within(const json_t *schema, const json_t *document, int *n_visits)
{
    if (++*n_visits > MAX_VISITS || !(schema = schema_resolve(schema, document)))
        return KIND_ANY;
    const json_t *type = json_object_get(schema, "type"), *constant = json_object_get(schema, "const");
    if (type)
        return (json_is_array(type) ? union_of(type, type_named, n_visits) : type_named(type)) |
               (json_is_true(json_object_get(schema, "nullable")) ? KIND_NULL : 0);
    if (constant)
        return value_kind_of(constant);
    const json_t *options = json_object_get(schema, json_object_get(schema, "anyOf") ? "anyOf" : "oneOf");
    unsigned types = 0;
    for (size_t i = 0; i < json_array_size(options) && types != KIND_ANY; i++)
        types |= types_within(json_array_get(options, i), document, n_visits);
    return types ? types : union_of(json_object_get(schema, "enum"), value_kind_of, n_visits);
}

unsigned schema_types(const json_t *schema, const json_t *document)
{
    return types_within(schema, document, &(int){0});
}
