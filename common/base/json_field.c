#include "base/json_field.h"

#include <math.h>

const json_t *json_field(const json_t *object, const char *key)
{
    const json_t *member = json_object_get(object, key);
    return json_is_null(member) ? NULL : member;
}

bool json_to_int(const json_t *json, int min, int max, int *value)
{
    double number = json_number_value(json);
    if (!json_is_number(json) || number < min || number > max || number != floor(number))
        return false;
    *value = (int)number;
    return true;
}

bool json_field_int(const json_t *object, const char *key, int min, int max, int *value, error *err)
{
    const json_t *member = json_field(object, key);
    if (!member)
        return (*value >= min && *value <= max) || FAIL(err, "%s is missing", key);
    return json_to_int(member, min, max, value) ||
           FAIL(err, "%s must be a whole number from %d to %d", key, min, max);
}

bool json_field_double(const json_t *object, const char *key, double min, double max, double *value,
                       error *err)
{
    const json_t *member = json_field(object, key);
    if (!member)
        return (*value >= min && *value <= max) || FAIL(err, "%s is missing", key);
    double number = json_number_value(member);
    if (!json_is_number(member) || number < min || number > max)
        return FAIL(err, "%s must be a number from %g to %g", key, min, max);
    *value = number;
    return true;
}

bool json_field_float(const json_t *object, const char *key, double min, double max, float *value, error *err)
{
    double wide = *value;
    bool ok = json_field_double(object, key, min, max, &wide, err);
    *value = (float)wide;
    return ok;
}

bool json_field_flag(const json_t *object, const char *key, bool *value, error *err)
{
    const json_t *member = json_object_get(object, key);
    if (!member)
        return true;
    *value = json_is_true(member);
    return json_is_boolean(member) || json_is_null(member) || FAIL(err, "%s must be true or false", key);
}

bool json_field_text(const json_t *object, const char *key, const char **value, error *err)
{
    const json_t *member = json_field(object, key);
    if (!member)
        return *value || FAIL(err, "%s is missing", key);
    if (!json_is_string(member))
        return FAIL(err, "%s must be a string", key);
    *value = json_string_value(member);
    return true;
}
