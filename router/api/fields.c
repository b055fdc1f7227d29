#include "router/api/fields.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "router/api/json_cost.h"
#include "router/api/json_repair.h"

json_t *fields_parse(const buf *body, api_error *err)
{
    json_error_t why;
    json_t *root = json_load_charged(buf_text(body), body->length, JSON_ALLOW_NUL | JSON_DECODE_ANY, &why);
    buf repaired = {0};
    if (!root && json_repair((text_span){buf_text(body), body->length}, &repaired))
        root =
            json_load_charged(buf_text(&repaired), repaired.length, JSON_ALLOW_NUL | JSON_DECODE_ANY, &why);
    buf_free(&repaired);
    if (json_is_object(root))
        return root;
    if (root)
        api_error_set(err, 400, "invalid_json", "", "the body must be a JSON object");
    else
        api_error_set(err, 400, "invalid_json", "", "the body is not JSON: %s, at byte %d", why.text,
                      why.position);
    json_decref(root);
    return NULL;
}

void field_fail(const fields *f, const char *key, const char *format, ...)
{
    char param[sizeof f->err->param], rest[sizeof f->err->text.message];
    snprintf(param, sizeof param, "%s%.32s", f->path, key);
    va_list args;
    va_start(args, format);
    vsnprintf(rest, sizeof rest, format, args);
    va_end(args);
    api_error_set(f->err, 400, "invalid_value", param, "%s %s", param, rest);
}

bool field_flag(const fields *f, const char *key, bool *value)
{
    const json_t *member = json_field(f->object, key);
    if (member)
        *value = json_is_true(member);
    return !member || json_is_boolean(member) || FIELD_FAIL(f, key, "must be true or false");
}

bool field_int(const fields *f, const char *key, int min, int max, int *value)
{
    const json_t *member = json_field(f->object, key);
    return !member || json_to_int(member, min, max, value) ||
           FIELD_FAIL(f, key, "must be a whole number from %d to %d", min, max);
}

bool field_int64(const fields *f, const char *key, int64_t *value)
{
    const json_t *member = json_field(f->object, key);
    double real = json_real_value(member);
    bool whole = json_is_real(member) && real == floor(real) && fabs(real) < 0x1p63;
    if (member)
        *value = whole ? (int64_t)real : json_integer_value(member);
    return !member || whole || json_is_integer(member) ||
           FIELD_FAIL(f, key, "must be a whole number that fits 64 bits, signed");
}

bool field_float(const fields *f, const char *key, double min, double max, float *value)
{
    error unused;
    return !json_field(f->object, key) || json_field_float(f->object, key, min, max, value, &unused) ||
           FIELD_FAIL(f, key, "must be a number from %g to %g", min, max);
}

bool field_string(const fields *f, const char *key, const json_t **value)
{
    return !json_field(f->object, key) || field_required_string(f, key, value);
}

bool field_required_string(const fields *f, const char *key, const json_t **value)
{
    *value = json_field(f->object, key);
    return json_is_string(*value) || FIELD_FAIL(f, key, "must be a string");
}

bool field_list(const fields *f, const char *key, const json_t **value)
{
    *value = json_field(f->object, key);
    return !*value || json_is_array(*value) || FIELD_FAIL(f, key, "must be a list");
}

static void enter(const fields *f, const char *key, const json_t *object, fields *inner)
{
    *inner = (fields){.object = object, .err = f->err};
    snprintf(inner->path, sizeof inner->path, "%.60s%.32s.", f->path, key);
}

bool field_object(const fields *f, const char *key, fields *inner)
{
    enter(f, key, json_field(f->object, key), inner);
    return !inner->object || json_is_object(inner->object) || FIELD_FAIL(f, key, "must be an object");
}

bool field_item(const fields *f, const char *key, size_t index, fields *inner)
{
    char name[48];
    snprintf(name, sizeof name, "%s[%zu]", key, index);
    enter(f, name, json_array_get(json_field(f->object, key), index), inner);
    return json_is_object(inner->object) || FIELD_FAIL(f, name, "must be an object");
}

bool field_tokens(const fields *f, const char *key, const json_t *list, int vocab, token_vec *out)
{
    for (size_t i = 0; i < json_array_size(list); i++) {
        int token;
        if (!json_to_int(json_array_get(list, i), 0, vocab - 1, &token))
            return FIELD_FAIL(f, key, "must hold token ids from 0 to %d, and item %zu is not one", vocab - 1,
                              i);
        vec_push(out, token);
    }
    return true;
}

bool json_is_text(const json_t *value, const char *text)
{
    return json_is_string(value) && json_string_length(value) == strlen(text) &&
           !strcmp(json_string_value(value), text);
}
