/* Typed fields of an object in a request. An absent or null field leaves `*value`, the default, as it is.
 * A bad one gives a 400 that names it by its whole path. */
#pragma once

#include "base/json_field.h"
#include "base/vec.h"
#include "router/api/api_error.h"

typedef struct {
    const json_t *object;
    api_error *err;
    char path[96]; /* of the object, with a closing dot: "messages[2]." */
} fields;

/* The caller owns the object. */
json_t *fields_parse(const buf *body, api_error *err);

/* The message is the field's path, a space, and the rest. */
void field_fail(const fields *f, const char *key, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
#define FIELD_FAIL(...) (field_fail(__VA_ARGS__), false)

bool field_flag(const fields *f, const char *key, bool *value);
bool field_int(const fields *f, const char *key, int min, int max, int *value);
bool field_int64(const fields *f, const char *key, int64_t *value);
bool field_float(const fields *f, const char *key, double min, double max, float *value);

/* The string belongs to the object. */
bool field_string(const fields *f, const char *key, const json_t **value);
bool field_required_string(const fields *f, const char *key, const json_t **value);

/* An absent list reads as NULL, which has no items. */
bool field_list(const fields *f, const char *key, const json_t **value);

/* An absent object has no fields. */
bool field_object(const fields *f, const char *key, fields *inner);

/* Item `index` of the list `key`, which must be an object. */
bool field_item(const fields *f, const char *key, size_t index, fields *inner);

/* Appends `list`, which is field `key` or a part of it, as token ids below `vocab`. */
bool field_tokens(const fields *f, const char *key, const json_t *list, int vocab, token_vec *out);

/* Whether `value` is exactly this string. */
bool json_is_text(const json_t *value, const char *text);
