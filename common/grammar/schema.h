/* Turns a JSON Schema into a grammar, for this folder. Whatever the grammar allows, the schema accepts. */
#pragma once

#include "grammar/terms.h"

typedef struct {
    grammar_builder *b;
    const json_t *document;
    bool any_order;             /* of an object's members */
    const parameter_tags *tags; /* may be NULL */
} schema_compiler;

/* How a value is written. */
typedef enum { AS_JSON, AS_JSON_KEY, AS_PARAMETERS, AS_PARAMETER_KEY, AS_PARAMETER } value_form;

/* NUMBER includes INTEGER. */
typedef enum {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_ANY = 127,
} type_set;

/* One thing that a value must meet. Each kind names the members that it uses, and the others are zero. */
typedef enum {
    /* These leave a choice, and are replaced by others before a value is compiled. */
    DEMAND_ANY_OF,     /* json: a list of schemas */
    DEMAND_ONE_OF,     /* json: likewise; key, if any: a discriminator, which Pydantic needs */
    DEMAND_IF,         /* json: the schema that has "if" */
    DEMAND_DEPENDENCY, /* with `key`, an object meets json: a schema, or a list of other keys */
    DEMAND_NOT,        /* json: a schema */

    DEMAND_KEYWORDS, /* json: a schema, of which only the keywords that leave no choice count */
    DEMAND_TYPES,    /* number: a type_set */
    DEMAND_TERM,     /* number: a term for strings */
    DEMAND_UNLISTED, /* not a value that the schema in json lists */
    DEMAND_BEYOND, /* below the lower bound of the schema in json if `number` is 1, and above its upper if -1
                    */
    DEMAND_MIN_ITEMS, /* number */
    DEMAND_MAX_ITEMS, /* number */
    DEMAND_FIRST_NOT, /* an array's first item does not meet json */
    DEMAND_HAS,       /* key, whose value does not meet json if that is given */
    DEMAND_LACKS,     /* key */
} demand_kind;

typedef struct {
    demand_kind kind;
    int32_t number;
    const json_t *json;
    const char *key;
} demand;

/* A conjunction. Schemas are never merged, so those in a recursion come back as the same list. */
typedef VEC(demand) demands;

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define FOR_EACH_DEMAND(each, list, wanted_kind)                                                             \
    for (const demand *each = (list)->items; each && each < (list)->items + (list)->count; each++)           \
        if (each->kind == (wanted_kind))
/* NOLINTEND(bugprone-macro-parentheses) */

typedef VEC(const json_t *) json_list;

/* schema_keywords.c */

/* Fails on a keyword that cannot be honoured. Returns the types that the others apply to. */
type_set schema_check_keywords(const schema_compiler *c, const json_t *schema);

/* What "type" allows. */
type_set schema_allowed_types(const schema_compiler *c, const json_t *schema);
type_set schema_type_of(const json_t *value);

count_range schema_count_range(const schema_compiler *c, const json_t *schema, const char *min,
                               const char *max);

/* NULL if absent or null, and a failure if it is of another type. */
const json_t *schema_member(const schema_compiler *c, const json_t *schema, const char *keyword,
                            json_type type);

/* Value `index` of a const or an enum, or NULL. */
const json_t *schema_listed_value(const json_t *schema, size_t index);
bool schema_has_list(const json_t *schema);
bool schema_lists(const schema_compiler *c, const json_t *schema, const json_t *value);

/* The strings in which a pattern is found. `pattern` outlives the builder. */
term schema_pattern(const schema_compiler *c, text_span pattern, const char *keyword);

/* schema_demands.c */

void demands_add(const schema_compiler *c, demands *d, demand added);

/* Follows $ref and allOf. NULL demands nothing. */
void demands_add_schema(const schema_compiler *c, demands *d, const json_t *schema);

demands demands_without(const demands *d, size_t index);

/* What types, and lists of values, leave. */
type_set demands_types(const schema_compiler *c, const demands *d);
count_range demands_count_range(const schema_compiler *c, const demands *d, const char *min, const char *max);

/* The first schema with a const or an enum, or NULL. */
const json_t *demands_listing(const demands *d);

/* The schemas that the member `key` of an object must meet. The caller frees the list. */
json_list demands_member_schemas(const schema_compiler *c, const demands *d, const char *key);
demands demands_of_member(const schema_compiler *c, const demands *d, const char *key);

typedef struct {
    const char *name;
    bool required;
} named_key;

/* The declared keys in their order, then those that are only required. */
typedef struct {
    VEC(named_key) list;
    json_t *places; /* in the list, by name */
    bool any_declared;
} key_list;

key_list demands_keys(const schema_compiler *c, const demands *d);
void key_list_free(key_list *keys);

/* schema.c */

/* Those of the allowed types that are written. */
type_set schema_written_types(const schema_compiler *c, const demands *d);

/* Frees the list. */
grammar_node schema_take(const schema_compiler *c, demands *d, value_form form);

/* schema_negation.c. For a list whose only choices are DEMAND_NOT. It drops those that hold anyway, and
 * returns NODE_UNSEEN if that was all of them. */
grammar_node schema_negations(const schema_compiler *c, demands *d, value_form form);

/* The rest are for lists that leave no choice. */

/* schema_scalars.c */
number_bound schema_bound(const schema_compiler *c, const json_t *schema, int inwards);
grammar_node schema_number(const schema_compiler *c, const demands *d, type_set types);
term schema_string_term(const schema_compiler *c, const demands *d);

/* The listed values that meet every demand. The caller frees the list. */
json_list schema_listed_values(const schema_compiler *c, const demands *d);

/* schema_arrays.c and schema_objects.c */
const json_t *schema_of_item(const schema_compiler *c, const json_t *schema, size_t index);
grammar_node schema_array(const schema_compiler *c, const demands *d);
grammar_node schema_object(const schema_compiler *c, const demands *d, value_form form);
