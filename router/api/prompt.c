#include "router/api/prompt.h"

#include "base/macros.h"
#include "router/api/messages.h"

static bool encode(const served_model *m, const fields *request, const char *key, const char *text,
                   size_t length, bool add_special, token_vec *out)
{
    error why;
    if (!m->tokenizer)
        return FIELD_FAIL(request, key, "cannot be text, as the model has no tokenizer.json: send token ids");
    if (!field_flag(request, "add_special_tokens", &add_special))
        return false;
    if (!tokenizer_encode(m->tokenizer, text, length, add_special, out, &why))
        return FIELD_FAIL(request, key, "cannot be tokenized: %s", why.message);
    for (size_t i = 0; i < out->count; i++)
        if (out->items[i] >= m->config.vocab)
            return FIELD_FAIL(request, key, "holds token %d, which the model lacks", out->items[i]);
    return true;
}

bool prompt_from_value(const served_model *m, const fields *request, const json_t *value, token_vec *out)
{
    if (json_is_string(value))
        return encode(m, request, "prompt", json_string_value(value), json_string_length(value), true, out);
    if (json_is_array(value))
        return field_tokens(request, "prompt", value, m->config.vocab, out);
    return FIELD_FAIL(request, "prompt", "must be a string, a list of token ids, or a list of either");
}

static bool check_tools(const fields *request)
{
    const json_t *tools, *name;
    if (!field_list(request, "tools", &tools))
        return false;
    for (size_t i = 0; i < json_array_size(tools); i++) {
        fields tool, function;
        if (!field_item(request, "tools", i, &tool) || !field_object(&tool, "function", &function) ||
            !field_required_string(&function, "name", &name))
            return false;
    }
    return true;
}

/* Everything but `messages`. The request's own fields win over chat_template_kwargs. */
static bool read_variables(const fields *request, json_t *variables)
{
    static const char *const PASSED[] = {"tools", "documents", "reasoning_effort", "add_generation_prompt"};
    fields extra;
    const json_t *unused;
    bool flag;
    if (!field_object(request, "chat_template_kwargs", &extra) || !check_tools(request) ||
        !field_list(request, "documents", &unused) || !field_string(request, "reasoning_effort", &unused) ||
        !field_flag(request, "add_generation_prompt", &flag))
        return false;
    /* transformers always defines these three. */
    json_object_set_new(variables, "tools", json_null());
    json_object_set_new(variables, "documents", json_null());
    json_object_set_new(variables, "add_generation_prompt", json_true());
    if (extra.object)
        json_object_update(variables, (json_t *)extra.object);
    for (size_t i = 0; i < COUNT_OF(PASSED); i++) {
        const json_t *value = json_field(request->object, PASSED[i]);
        if (value && (!json_is_array(value) || json_array_size(value)))
            json_object_set(variables, PASSED[i], (json_t *)value);
    }
    return true;
}

static bool render(const served_model *m, const fields *request, json_t *variables, buf *text)
{
    json_t *parsed = messages_read(request, true);
    if (!parsed)
        return false;
    error why, unused;
    json_object_set(variables, "messages", parsed);
    bool ok = chat_template_render(m->chat_template, variables, text, &why);
    if (!ok) {
        /* Most templates want past calls' arguments as objects, but some add them to strings. */
        json_t *unparsed = messages_read(request, false);
        json_object_set_new(variables, "messages", unparsed);
        buf_truncate(text, 0);
        ok =
            !json_equal(parsed, unparsed) && chat_template_render(m->chat_template, variables, text, &unused);
    }
    json_decref(parsed);
    return ok || FIELD_FAIL(request, "messages", "were refused by the chat template: %s", why.message);
}

bool prompt_from_chat(const served_model *m, const fields *request, token_vec *out)
{
    if (!m->chat_template)
        return FIELD_FAIL(
            request, "messages",
            "need a chat template, and the model has none: use /v1/completions or --chat-template");
    json_t *variables = json_object();
    buf text = {0};
    bool ok = read_variables(request, variables) && render(m, request, variables, &text) &&
              encode(m, request, "messages", buf_text(&text), text.length, false, out);
    buf_free(&text);
    json_decref(variables);
    return ok;
}
