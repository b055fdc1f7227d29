/* Turns a JSON Schema into a grammar, for this folder. Whatever the grammar allows, the schema accepts. */
#pragma once

#include "grammar/json_syntax.h"

typedef struct {
    grammar_builder *b;
    const json_t *document;
} schema_compiler;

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

/* schema_keywords.c */

/* Whether a keyword restricts values; the others are annotations. */
bool schema_is_constraint(const char *keyword);

/* Fails on a keyword that cannot be honoured. Returns the types that the others apply to. */
type_set schema_check_keywords(const schema_compiler *c, const json_t *schema);

/* What "type" allows. */
type_set schema_allowed_types(const schema_compiler *c, const json_t *schema);
json_t *schema_type_names(type_set types);
type_set schema_type_of(const json_t *value);

count_range schema_count_range(const schema_compiler *c, const json_t *schema, const char *min,
                               const char *max);

/* Counts the work too. False once the builder has failed. */
bool schema_values_equal(const schema_compiler *c, const json_t *a, const json_t *b);

/* NULL if absent or null, and a failure if it is of another type. */
const json_t *schema_member(const schema_compiler *c, const json_t *schema, const char *keyword,
                            json_type type);

/* schema.c. NULL accepts anything. */
grammar_node schema_compile(const schema_compiler *c, const json_t *schema);

/* schema_containers.c */
grammar_node schema_array(const schema_compiler *c, const json_t *schema);
grammar_node schema_object(const schema_compiler *c, const json_t *schema);

/* schema_branches.c */

/* The first of $ref, allOf, anyOf and oneOf that a schema has, or NULL. */
const char *schema_branching_keyword(const json_t *schema);
grammar_node schema_branches(const schema_compiler *c, const json_t *schema, const char *keyword);

/* What meets `schema`, and `outer` but for its `keyword`. The builder owns it. */
const json_t *schema_merge(const schema_compiler *c, const json_t *schema, const json_t *outer,
                           const char *keyword);
