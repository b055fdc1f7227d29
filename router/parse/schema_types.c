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

/* Follows $ref, and an allOf of one. NULL if that leads nowhere. */
static const json_t *schema_resolve(const json_t *schema, const json_t *document)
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

/* The first that declares the key, in the schema or in its branches. */
static const json_t *find_declared(const json_t *schema, const json_t *document, const char *key,
                                   size_t length, int *n_visits)
{
    static const char *const LISTS[] = {"allOf", "anyOf", "oneOf"};
    if (++*n_visits > MAX_VISITS)
        return NULL;
    const json_t *found = json_object_getn(json_object_get(schema, "properties"), key, length);
    const char *pointer = json_string_value(json_object_get(schema, "$ref"));
    if (!found && pointer)
        found = find_declared(look_up(pointer, document), document, key, length, n_visits);
    for (size_t list = 0; list < COUNT_OF(LISTS); list++) {
        const json_t *branches = json_object_get(schema, LISTS[list]);
        for (size_t i = 0; !found && i < json_array_size(branches) && *n_visits <= MAX_VISITS; i++)
            found = find_declared(json_array_get(branches, i), document, key, length, n_visits);
    }
    return found;
}

const json_t *schema_of_declared(const json_t *document, const char *key, size_t length)
{
    return find_declared(document, document, key, length, &(int){0});
}

const json_t *schema_of_member(const json_t *document, const char *key, size_t length)
{
    const json_t *member = schema_of_declared(document, key, length),
                 *object = schema_resolve(document, document);
    json_t *by_pattern = json_object_get(object, "patternProperties");
    const json_t *others = json_object_get(object, "additionalProperties");
    if (!member && json_object_size(by_pattern))
        return json_object_size(by_pattern) == 1 && !json_is_object(others)
                   ? json_object_iter_value(json_object_iter(by_pattern))
                   : NULL;
    return member ? member : others;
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
    types = types ? types : union_of(json_object_get(schema, "enum"), value_kind_of, n_visits);
    const json_t *all = json_object_get(schema, "allOf");
    for (size_t i = 0; i < json_array_size(all) && *n_visits <= MAX_VISITS; i++)
        types &= types_within(json_array_get(all, i), document, n_visits);
    bool for_strings = json_object_get(schema, "pattern") || json_object_get(schema, "format") ||
                       json_object_get(schema, "minLength") || json_object_get(schema, "maxLength");
    return for_strings && types == KIND_ANY ? KIND_STRING : types;
}

unsigned schema_types(const json_t *schema, const json_t *document)
{
    return types_within(schema, document, &(int){0});
}
