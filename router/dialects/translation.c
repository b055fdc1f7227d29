#include "router/dialects/translation.h"

#include <stdio.h>

#include "base/macros.h"
#include "router/api/prompt.h"
#include "router/dialects/dialects.h"

void translation_copy(const fields *from, const char *key, json_t *to, const char *new_key)
{
    const json_t *value = json_field(from->object, key);
    if (value)
        json_object_set(to, new_key, (json_t *)value);
}

json_t *translation_begin(const fields *body)
{
    static const char *const SHARED[] = {"model",
                                         "stream",
                                         "temperature",
                                         "top_p",
                                         "top_k",
                                         "min_p",
                                         "seed",
                                         "repetition_penalty",
                                         "frequency_penalty",
                                         "presence_penalty",
                                         "logit_bias",
                                         "min_tokens",
                                         "ignore_eos",
                                         "stop",
                                         "stop_token_ids",
                                         "cache_salt",
                                         "priority",
                                         "chat_template_kwargs",
                                         "thinking_token_budget"};
    json_t *request = json_pack("{s[]}", "tools");
    for (size_t i = 0; i < COUNT_OF(SHARED); i++)
        translation_copy(body, SHARED[i], request, SHARED[i]);
    return request;
}

bool translation_refuse(const fields *f, const char *key, const char *why)
{
    const json_t *value = json_field(f->object, key);
    return !value || json_is_false(value) || json_is_text(value, "") ||
           (json_is_array(value) && !json_array_size(value)) ||
           FIELD_UNSUPPORTED(f, key, "is not supported: %s", why);
}

static bool read_part(const fields *part, const json_t **text)
{
    static const struct {
        const char *type, *key;
    } KINDS[] = {{"text", "text"},
                 {"input_text", "text"},
                 {"output_text", "text"},
                 {"reasoning_text", "text"},
                 {"summary_text", "text"},
                 {"refusal", "refusal"},
                 {"tool_reference", "tool_name"}};
    const json_t *type;
    if (!field_required_string(part, "type", &type))
        return false;
    for (size_t i = 0; i < COUNT_OF(KINDS); i++)
        if (json_is_text(type, KINDS[i].type))
            return field_required_string(part, KINDS[i].key, text);
    return FIELD_UNSUPPORTED(part, "type", "\"%.40s\" is not supported: only text is",
                             json_string_value(type));
}

bool translation_read_text(const fields *f, const char *key, buf *out)
{
    const json_t *value = json_field(f->object, key);
    if (json_is_string(value))
        buf_append(out, json_string_value(value), json_string_length(value));
    else if (value && !json_is_array(value))
        return FIELD_FAIL(f, key, "must be a string or a list of text parts");
    for (size_t i = 0; i < json_array_size(value); i++) {
        fields part;
        const json_t *text;
        if (!field_item(f, key, i, &part) || !read_part(&part, &text))
            return false;
        if (i)
            buf_append_byte(out, '\n');
        buf_append(out, json_string_value(text), json_string_length(text));
    }
    return true;
}

bool translation_add_tool(json_t *request, const fields *tool, const json_t *name, const json_t *schema)
{
    const json_t *description = NULL;
    bool strict = false;
    if (!field_string(tool, "description", &description) || !field_flag(tool, "strict", &strict))
        return false;
    json_t *function = json_pack("{sO,sO*,sO*,so*}", "name", name, "description", description, "parameters",
                                 schema, "strict", strict ? json_true() : NULL);
    json_array_append_new(json_object_get(request, "tools"),
                          json_pack("{ss,so}", "type", "function", "function", function));
    return true;
}

json_t *translation_tool_reference(const json_t *name)
{
    return json_pack("{ss,s{sO}}", "type", "function", "function", "name", name);
}

bool translation_read_format(const fields *f, const char *key, json_t *request)
{
    fields format;
    if (!field_object(f, key, &format))
        return false;
    const json_t *type = json_field(format.object, "type"), *schema = json_field(format.object, "schema");
    if (!format.object || json_is_text(type, "text"))
        return true;
    if (!json_is_text(type, "json_schema") && !json_is_text(type, "json_object"))
        return FIELD_FAIL(&format, "type", "must be text, json_object or json_schema");
    if (json_is_text(type, "json_schema") && !json_is_object(schema))
        return FIELD_FAIL(&format, "schema", "must be a JSON schema");
    json_object_set_new(request, "response_format",
                        json_pack("{sO,s{sO*}}", "type", type, "json_schema", "schema", schema));
    return true;
}

bool translation_count(const served_model *m, const fields *request, const char *more_members, buf *out)
{
    token_vec tokens = {0};
    bool ok = served_model_read_name(m, request) && prompt_from_chat(m, request, &tokens);
    if (ok)
        buf_format(out, "{%s\"input_tokens\":%zu}", more_members, tokens.count);
    vec_free(&tokens);
    return ok;
}

static void replace(const char *text, const field_name *name, char *out, size_t size)
{
    const char *at = strstr(text, name->chat);
    if (at)
        snprintf(out, size, "%.*s%s%s", (int)(at - text), text, name->own, at + strlen(name->chat));
}

api_error translation_rename(const api_error *err, const field_name *names)
{
    api_error renamed = *err;
    while (names->chat && !strstr(err->param, names->chat))
        names++;
    if (names->chat) {
        replace(err->param, names, renamed.param, sizeof renamed.param);
        replace(err->text.message, names, renamed.text.message, sizeof renamed.text.message);
    }
    return renamed;
}

void dialect_loosen_limit(api_request *request, uint32_t max_context)
{
    if (request->prompts.items[0].tokens.count + request->sampling.max_tokens > max_context) {
        request->sampling.max_tokens = 0;
        request->max_tokens_field = NULL;
    }
}
