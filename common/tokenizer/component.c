#include "tokenizer/component.h"

#include <string.h>

/* The JSON parser bounds the depth. */
static bool visit(const json_t *json, const char *list_key, component_reader *read, void *self, error *err)
{
    const char *type = NULL;
    if (!json_field_text(json, "type", &type, err))
        return false;
    if (strcmp(type, "Sequence") != 0)
        return read(self, type, json, err);
    const json_t *list = json_field(json, list_key);
    if (!json_is_array(list))
        return FAIL(err, "%s must be a list", list_key);
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!visit(json_array_get(list, i), list_key, read, self, err))
            return false;
    return true;
}

bool components_read(const json_t *root, const char *key, const char *list_key, component_reader *read,
                     void *self, error *err)
{
    const json_t *json = json_field(root, key);
    if (!json || visit(json, list_key, read, self, err))
        return true;
    error_prefix(err, "%s", key);
    return false;
}

bool component_refuse(const char *type, error *err)
{
    return FAIL(err, "%s is not supported", type);
}
