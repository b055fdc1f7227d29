/* Gathers what a value must meet, and reads it back. */
#include <ctype.h>

#include "base/json_field.h"
#include "base/macros.h"
#include "grammar/schema.h"

enum { MAX_SHOWN_BYTES = 200 };

/* One step of a JSON pointer in a URI fragment. Returns where the next one starts. */
static const char *read_step(const char *text, buf *name)
{
    buf_truncate(name, 0);
    for (; *text && *text != '/'; text++) {
        char byte = *text;
        if (byte == '~' && (text[1] == '0' || text[1] == '1')) {
            byte = *++text == '0' ? '~' : '/';
        } else if (byte == '%' && isxdigit((uint8_t)text[1]) && isxdigit((uint8_t)text[2])) {
            byte = (char)strtol((char[]){text[1], text[2], 0}, NULL, 16);
            text += 2;
        }
        buf_append_byte(name, byte);
    }
    return text;
}

static const json_t *resolve(const schema_compiler *c, const json_t *schema)
{
    const char *reference = json_string_value(schema_member(c, schema, "$ref", JSON_STRING));
    if (!reference || !builder_spend(c->b, strlen(reference)))
        return json_false();
    const json_t *target = *reference == '#' ? c->document : NULL;
    const char *rest = reference + !!target;
    buf name = {0};
    while (target && *rest == '/') {
        rest = read_step(rest + 1, &name);
        char *end;
        size_t index = strtoul(buf_text(&name), &end, 10);
        target = json_is_array(target) && name.length && !*end
                     ? json_array_get(target, index)
                     : json_object_getn(target, buf_text(&name), name.length);
    }
    buf_free(&name);
    if (target && !*rest)
        return target;
    builder_fail(c->b, "\"$ref\" is not supported: \"%.*s\" is not a place in this schema",
                 (int)utf8_valid_length((text_span){reference, strnlen(reference, MAX_SHOWN_BYTES)}),
                 reference);
    return json_false();
}

void demands_add(const schema_compiler *c, demands *d, demand added)
{
    if (!builder_spend(c->b, 1 + d->count / 8))
        return;
    FOR_EACH_DEMAND (each, d, added.kind)
        if (each->number == added.number && each->json == added.json && each->key == added.key)
            return;
    vec_push(d, added);
}

static void add_choices(const schema_compiler *c, demands *d, const json_t *schema)
{
    static const char *const DEPENDENCIES[] = {"dependencies", "dependentRequired", "dependentSchemas"};
    const json_t *found;
    const char *key,
        *tag = json_string_value(json_field(json_field(schema, "discriminator"), "propertyName"));
    if ((found = schema_member(c, schema, "anyOf", JSON_ARRAY)))
        demands_add(c, d, (demand){.kind = DEMAND_ANY_OF, .json = found});
    if ((found = schema_member(c, schema, "oneOf", JSON_ARRAY)))
        demands_add(c, d, (demand){.kind = DEMAND_ONE_OF, .json = found, .key = tag});
    if ((found = json_field(schema, "not")))
        demands_add(c, d, (demand){.kind = DEMAND_NOT, .json = found});
    if (json_field(schema, "if"))
        demands_add(c, d, (demand){.kind = DEMAND_IF, .json = schema});
    for (size_t i = 0; i < COUNT_OF(DEPENDENCIES); i++) {
        json_t *by_key = (json_t *)schema_member(c, schema, DEPENDENCIES[i], JSON_OBJECT);
        json_object_foreach(by_key, key, found)
            demands_add(c, d, (demand){.kind = DEMAND_DEPENDENCY, .json = found, .key = key});
    }
}

void demands_add_schema(const schema_compiler *c, demands *d, const json_t *schema)
{
    if (json_is_false(schema))
        demands_add(c, d, (demand){.kind = DEMAND_TYPES, .number = 0});
    else if (schema && !json_is_object(schema) && !json_is_true(schema))
        builder_fail(c->b, "a schema must be an object, true or false");
    if (!json_is_object(schema) || !builder_descend(c->b))
        return;
    const json_t *all = schema_member(c, schema, "allOf", JSON_ARRAY);
    if (json_field(schema, "$ref"))
        demands_add_schema(c, d, resolve(c, schema));
    for (size_t i = 0; i < json_array_size(all) && builder_spend(c->b, 1); i++)
        demands_add_schema(c, d, json_array_get(all, i));
    schema_member(c, schema, "enum", JSON_ARRAY);
    if (schema_check_keywords(c, schema) || json_field(schema, "type") || schema_has_list(schema))
        demands_add(c, d, (demand){.kind = DEMAND_KEYWORDS, .json = schema});
    add_choices(c, d, schema);
    builder_ascend(c->b, NODE_NOTHING);
}

demands demands_without(const demands *d, size_t index)
{
    demands rest = {0};
    vec_append(&rest, d->items, d->count);
    if (index < rest.count)
        vec_remove(&rest, index);
    return rest;
}

type_set demands_types(const schema_compiler *c, const demands *d)
{
    type_set types = TYPE_ANY;
    builder_spend(c->b, d->count / 4);
    FOR_EACH_DEMAND (each, d, DEMAND_TYPES)
        types &= each->number;
    FOR_EACH_DEMAND (each, d, DEMAND_KEYWORDS) {
        type_set listed = 0;
        const json_t *value;
        for (size_t i = 0; (value = schema_listed_value(each->json, i)) && builder_spend(c->b, 1); i++)
            listed |= schema_type_of(value);
        types &= schema_allowed_types(c, each->json) & (schema_has_list(each->json) ? listed : TYPE_ANY);
    }
    return types;
}

count_range demands_count_range(const schema_compiler *c, const demands *d, const char *min, const char *max)
{
    count_range all = ANY_COUNT;
    FOR_EACH_DEMAND (each, d, DEMAND_KEYWORDS) {
        count_range own = schema_count_range(c, each->json, min, max);
        all = (count_range){MAX(all.min, own.min), MIN(all.max, own.max)};
    }
    return all;
}

const json_t *demands_listing(const demands *d)
{
    FOR_EACH_DEMAND (each, d, DEMAND_KEYWORDS)
        if (schema_has_list(each->json))
            return each->json;
    return NULL;
}

json_list demands_member_schemas(const schema_compiler *c, const demands *d, const char *key)
{
    json_list found = {0};
    text_span name = {key, strlen(key)}, pattern;
    FOR_EACH_DEMAND (each, d, DEMAND_KEYWORDS) {
        size_t n_before = found.count;
        json_t *by_pattern = (json_t *)schema_member(c, each->json, "patternProperties", JSON_OBJECT);
        if (!builder_spend(c->b, 2 + name.length / 16 + json_object_size(by_pattern)))
            break;
        const json_t *schema = json_object_get(json_field(each->json, "properties"), key);
        if (schema)
            vec_push(&found, schema);
        json_object_keylen_foreach(by_pattern, pattern.data, pattern.length, schema)
        {
            if (term_matches(c->b, schema_pattern(c, pattern, "patternProperties"), name))
                vec_push(&found, schema);
        }
        if (found.count == n_before && (schema = json_field(each->json, "additionalProperties")))
            vec_push(&found, schema);
    }
    return found;
}

demands demands_of_member(const schema_compiler *c, const demands *d, const char *key)
{
    demands member = {0};
    json_list schemas = demands_member_schemas(c, d, key);
    for (size_t i = 0; i < schemas.count; i++)
        demands_add_schema(c, &member, schemas.items[i]);
    vec_free(&schemas);
    if (!builder_spend(c->b, d->count * (1 + strlen(key) / 64) / 4))
        return member;
    FOR_EACH_DEMAND (each, d, DEMAND_LACKS)
        if (strcmp(each->key, key) == 0)
            demands_add_schema(c, &member, json_false());
    FOR_EACH_DEMAND (each, d, DEMAND_HAS)
        if (each->json && strcmp(each->key, key) == 0)
            demands_add(c, &member, (demand){.kind = DEMAND_NOT, .json = each->json});
    return member;
}

void key_list_free(key_list *keys)
{
    vec_free(&keys->list);
    json_decref(keys->places);
}

static void add_key(const schema_compiler *c, key_list *keys, const char *name, bool required)
{
    if (!builder_spend(c->b, 6 + strlen(name) / 4))
        return;
    const json_t *place = json_object_get(keys->places, name);
    if (place) {
        CHECK(keys->list.items);
        keys->list.items[json_integer_value(place)].required |= required;
        return;
    }
    json_object_set_new_nocheck(keys->places, name, json_integer((json_int_t)keys->list.count));
    vec_push(&keys->list, (named_key){name, required});
}

key_list demands_keys(const schema_compiler *c, const demands *d)
{
    key_list keys = {.places = json_object()};
    const char *name;
    const json_t *value;
    FOR_EACH_DEMAND (each, d, DEMAND_KEYWORDS) {
        json_t *declared = (json_t *)schema_member(c, each->json, "properties", JSON_OBJECT);
        if (c->b->failed)
            break;
        json_object_foreach(declared, name, value) add_key(c, &keys, name, false);
    }
    keys.any_declared = keys.list.count;
    FOR_EACH_DEMAND (each, d, DEMAND_KEYWORDS) {
        const json_t *required = schema_member(c, each->json, "required", JSON_ARRAY);
        for (size_t i = 0; (value = json_array_get(required, i)) && !c->b->failed; i++) {
            if (json_is_string(value) && strlen(json_string_value(value)) == json_string_length(value))
                add_key(c, &keys, json_string_value(value), true);
            else
                builder_fail(c->b, "\"required\" must be a list of strings");
        }
    }
    FOR_EACH_DEMAND (each, d, DEMAND_HAS)
        add_key(c, &keys, each->key, true);
    return keys;
}
