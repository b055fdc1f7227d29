/* Which kinds of JSON value a schema allows, for formats that do not write a value's type. */
#pragma once

#include <jansson.h>

enum {
    KIND_STRING = 1,
    KIND_NUMBER = 2,
    KIND_BOOLEAN = 4,
    KIND_NULL = 8,
    KIND_ARRAY = 16,
    KIND_OBJECT = 32,
    KIND_ANY = 63,
};

/* A set of those: KIND_ANY where the schema does not say. `document` is what each $ref points into. */
unsigned schema_types(const json_t *schema, const json_t *document);

unsigned value_kind_of(const json_t *value);

/* The schema of one member of the objects that `document` describes, or NULL. */
const json_t *schema_of_member(const json_t *document, const char *key, size_t length);

/* The same, but only if the key is named in `properties`. */
const json_t *schema_of_declared(const json_t *document, const char *key, size_t length);
