/* Typed members of a JSON object in a model's files. An absent or null member leaves `*value`, the default,
 * as it is; a default outside the bounds makes the member required. Errors name the key. `object` may be
 * NULL, and owns whatever is returned. */
#pragma once

#include <jansson.h>

#include "base/error.h"

/* NULL if absent or null. */
const json_t *json_field(const json_t *object, const char *key);

/* Takes 64.0 for 64. */
bool json_to_int(const json_t *json, int min, int max, int *value);

bool json_field_int(const json_t *object, const char *key, int min, int max, int *value, error *err);
bool json_field_double(const json_t *object, const char *key, double min, double max, double *value,
                       error *err);
bool json_field_float(const json_t *object, const char *key, double min, double max, float *value,
                      error *err);

/* Null is false here, as it is to Python. */
bool json_field_flag(const json_t *object, const char *key, bool *value, error *err);

/* A NULL default makes it required. */
bool json_field_text(const json_t *object, const char *key, const char **value, error *err);
