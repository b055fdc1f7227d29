#include "router/api/unsupported.h"

#include "base/macros.h"

static bool is_off(const json_t *value)
{
    return json_is_false(value) || json_is_text(value, "") ||
           (json_is_array(value) && !json_array_size(value));
}

static bool is_one(const json_t *value)
{
    return json_number_value(value) == 1;
}

static bool is_plain_text(const json_t *value)
{
    return json_is_text(json_object_get(value, "type"), "text");
}

static bool is_only_text(const json_t *value)
{
    return json_array_size(value) == 1 && json_is_text(json_array_get(value, 0), "text");
}

static bool is_unforced(const json_t *value)
{
    return json_is_text(value, "auto") || json_is_text(value, "none");
}

static const struct {
    const char *name;
    bool (*is_harmless)(const json_t *value);
    const char *exception;
} FIELDS[] = {
    {"response_format", is_plain_text, " other than {\"type\": \"text\"}"},
    {"tool_choice", is_unforced, " other than \"auto\" or \"none\""},
    {"function_call", is_unforced, " other than \"auto\" or \"none\""},
    {"modalities", is_only_text, " other than [\"text\"]"},
    {"best_of", is_one, " other than 1"},
    {"allowed_token_ids", is_off, ""},
    {"audio", is_off, ""},
    {"bad_words", is_off, ""},
    {"chat_template", is_off, ""},
    {"continue_final_message", is_off, ""},
    {"echo", is_off, ""},
    {"functions", is_off, ""},
    {"guided_choice", is_off, ""},
    {"guided_grammar", is_off, ""},
    {"guided_json", is_off, ""},
    {"guided_regex", is_off, ""},
    {"logits_processors", is_off, ""},
    {"prompt_embeds", is_off, ""},
    {"prompt_logprobs", is_off, ""},
    {"structured_outputs", is_off, ""},
    {"suffix", is_off, ""},
    {"thinking_token_budget", is_off, ""},
    {"truncate_prompt_tokens", is_off, ""},
    {"use_beam_search", is_off, ""},
    {"web_search_options", is_off, ""},
};

bool unsupported_check(const fields *request)
{
    for (size_t i = 0; i < COUNT_OF(FIELDS); i++) {
        const json_t *value = json_field(request->object, FIELDS[i].name);
        if (value && !FIELDS[i].is_harmless(value))
            return API_FAIL(request->err, 400, "unsupported_parameter", FIELDS[i].name,
                            "%s%s is not supported", FIELDS[i].name, FIELDS[i].exception);
    }
    return true;
}
