/* $ref, allOf, anyOf and oneOf. The keywords beside one of them are merged into each of its branches. */
#include <ctype.h>

#include "base/json_field.h"
#include "base/macros.h"
#include "grammar/schema.h"

enum { MAX_HOPS = 32, MAX_SHOWN_BYTES = 200 };

const char *schema_branching_keyword(const json_t *schema)
{
    static const char *const NAMES[] = {"$ref", "allOf", "anyOf", "oneOf"};
    for (size_t i = 0; i < COUNT_OF(NAMES); i++)
        if (json_field(schema, NAMES[i]))
            return NAMES[i];
    return NULL;
}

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

/* These take their meaning from a neighbour, so the two must come from the same schema. */
static bool changes_neighbour(const json_t *schema, const char *keyword)
{
    static const char *const PAIRS[][2] = {
        {"additionalProperties", "properties"}, {"items", "prefixItems"}, {"additionalItems", "items"}};
    for (size_t i = 0; i < COUNT_OF(PAIRS); i++)
        for (int side = 0; side < 2; side++)
            if (strcmp(keyword, PAIRS[i][side]) == 0 && json_field(schema, PAIRS[i][!side]))
                return true;
    return false;
}

static void merge_keyword(const schema_compiler *c, json_t *merged, const json_t *schema, const json_t *outer,
                          const char *keyword)
{
    json_t *ours = json_object_get(schema, keyword), *theirs = json_object_get(outer, keyword);
    if (strcmp(keyword, "type") == 0) {
        json_object_set_new(
            merged, keyword,
            schema_type_names(schema_allowed_types(c, schema) & schema_allowed_types(c, outer)));
    } else if (strcmp(keyword, "required") == 0 && json_is_array(ours) && json_is_array(theirs)) {
        json_t *both = json_copy(ours);
        json_array_extend(both, theirs);
        builder_spend(c->b, json_array_size(both));
        json_object_set_new(merged, keyword, both);
    } else if (changes_neighbour(schema, keyword) ||
               (ours && ours != theirs &&
                (json_is_object(ours) || json_is_array(ours) || !schema_values_equal(c, ours, theirs)))) {
        builder_fail(c->b,
                     "\"%s\" is not supported: it is beside a $ref, allOf, anyOf or oneOf whose schema "
                     "restricts the same thing",
                     keyword);
    } else {
        json_object_set(merged, keyword, theirs);
    }
}

/* A copy holds its own keys, however long they are. */
static json_t *copy_schema(const schema_compiler *c, const json_t *schema)
{
    size_t work = 64, length;
    const char *name;
    const json_t *value;
    json_object_keylen_foreach((json_t *)schema, name, length, value) work += 16 + length / 4;
    json_t *copy =
        builder_spend(c->b, work) && json_is_object(schema) ? json_copy((json_t *)schema) : json_object();
    json_array_append_new(c->b->merged, copy);
    return copy;
}

const json_t *schema_merge(const schema_compiler *c, const json_t *schema, const json_t *outer,
                           const char *keyword)
{
    if (schema && !json_is_object(schema) && !json_is_true(schema))
        return schema;
    if (!builder_spend(c->b, 4 * json_object_size(outer)))
        return json_false();
    json_t *merged = NULL;
    const char *name;
    const json_t *value;
    json_object_foreach((json_t *)outer, name, value)
    {
        if (strcmp(name, keyword) == 0 || !schema_is_constraint(name))
            continue;
        if (!merged)
            merged = copy_schema(c, schema);
        merge_keyword(c, merged, schema, outer, name);
    }
    return merged ? merged : schema;
}

/* What a schema refers to, which accepts at least as much. */
static const json_t *referent(const schema_compiler *c, const json_t *schema)
{
    for (int hop = 0; hop < MAX_HOPS && json_field(schema, "$ref"); hop++)
        schema = resolve(c, schema);
    return schema;
}

/* Value `index` of a const or an enum. */
static const json_t *listed_value(const json_t *schema, size_t index)
{
    const json_t *only = json_object_get(schema, "const");
    return only ? (index ? NULL : only) : json_array_get(json_field(schema, "enum"), index);
}

static type_set possible_types(const schema_compiler *c, const json_t *schema)
{
    type_set listed = 0;
    for (size_t i = 0; listed_value(schema, i) && builder_spend(c->b, 1); i++)
        listed |= schema_type_of(listed_value(schema, i));
    return schema_allowed_types(c, schema) & (listed ? listed : TYPE_ANY);
}

static bool may_be_equal(const json_t *a, const json_t *b)
{
    if (json_is_number(a) && json_is_number(b))
        return json_number_value(a) == json_number_value(b);
    return json_typeof(a) == json_typeof(b) && (!json_is_string(a) || json_equal(a, b));
}

static bool lists_are_apart(const schema_compiler *c, const json_t *left, const json_t *right)
{
    const json_t *a, *b;
    for (size_t i = 0; (a = listed_value(left, i)); i++)
        for (size_t j = 0; (b = listed_value(right, j)); j++)
            if (!builder_spend(c->b, 2 + json_string_length(a) / 64) || may_be_equal(a, b))
                return false;
    return listed_value(left, 0) && listed_value(right, 0);
}

static const json_t *property_of(const schema_compiler *c, const json_t *schema, const char *name)
{
    return referent(c, json_field(json_field(schema, "properties"), name));
}

/* Whether no value fits two of the branches, provided that objects have the property `tag`, if any. */
static bool are_exclusive(const schema_compiler *c, const json_t *schema, const json_t *branches,
                          const char *tag)
{
    type_set allowed = schema_allowed_types(c, schema);
    for (size_t i = 1; i < json_array_size(branches); i++) {
        const json_t *a = referent(c, json_array_get(branches, i));
        for (size_t j = 0; j < i; j++) {
            const json_t *b = referent(c, json_array_get(branches, j));
            type_set shared = allowed & possible_types(c, a) & possible_types(c, b);
            if (!builder_spend(c->b, 8 + (tag ? strlen(tag) : 0)))
                return false;
            if (shared && !lists_are_apart(c, a, b) &&
                !(tag && shared == TYPE_OBJECT &&
                  lists_are_apart(c, property_of(c, a, tag), property_of(c, b, tag))))
                return false;
        }
    }
    return true;
}

/* A property whose listed values tell the object branches apart, or NULL. */
static const char *find_tag(const schema_compiler *c, const json_t *schema, const json_t *branches)
{
    const char *name = json_string_value(json_field(json_field(schema, "discriminator"), "propertyName"));
    if (name && are_exclusive(c, schema, branches, name))
        return name;
    const json_t *properties = NULL, *value;
    for (size_t i = 0; i < json_array_size(branches) && !properties; i++)
        properties = json_field(referent(c, json_array_get(branches, i)), "properties");
    json_object_foreach((json_t *)properties, name,
                        value) if (c->b->failed || are_exclusive(c, schema, branches, name)) return name;
    return NULL;
}

/* oneOf is anyOf when its branches exclude each other. Returns a schema that they must meet for that. */
static const json_t *exclusion(const schema_compiler *c, const json_t *schema, const json_t *branches)
{
    if (are_exclusive(c, schema, branches, NULL))
        return NULL;
    const char *tag = find_tag(c, schema, branches);
    if (!tag) {
        builder_fail(c->b,
                     "\"oneOf\" is not supported: its branches must differ in type, in listed values, or in "
                     "the listed values of one property; anyOf has no such limit");
        return NULL;
    }
    json_t *tagged = json_pack("{s[s]}", "required", tag);
    json_array_append_new(c->b->merged, tagged);
    return tagged;
}

grammar_node schema_branches(const schema_compiler *c, const json_t *schema, const char *keyword)
{
    if (strcmp(keyword, "$ref") == 0)
        return schema_compile(c, schema_merge(c, resolve(c, schema), schema, keyword));
    const json_t *branches = schema_member(c, schema, keyword, JSON_ARRAY);
    if (strcmp(keyword, "allOf") == 0 && json_array_size(branches) != 1)
        return builder_fail(c->b, "\"allOf\" is not supported, unless it has exactly one schema");
    const json_t *tagged = strcmp(keyword, "oneOf") == 0 ? exclusion(c, schema, branches) : NULL;
    word_vec options = {0};
    for (size_t i = 0; i < json_array_size(branches) && !c->b->failed; i++) {
        const json_t *branch = schema_merge(c, json_array_get(branches, i), schema, keyword);
        vec_push(&options, schema_compile(c, schema_merge(c, branch, tagged, "")));
    }
    return builder_take_choice(c->b, &options);
}
