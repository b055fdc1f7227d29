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
    enum { ON_BOTH, ON_CHAT, ON_TEXT } where;
} FIELDS[] = {
    {"function_call", is_unforced, " other than \"auto\" or \"none\"", ON_BOTH},
    {"modalities", is_only_text, " other than [\"text\"]", ON_BOTH},
    {"best_of", is_one, " other than 1", ON_BOTH},
    {"echo", is_off, " in a chat", ON_CHAT},
    {"tool_choice", is_unforced, " outside a chat", ON_TEXT},
    {"continue_final_message", is_off, " outside a chat", ON_TEXT},
    {"thinking_token_budget", is_off, " outside a chat", ON_TEXT},
    {"allowed_token_ids", is_off, "", ON_BOTH},
    {"audio", is_off, "", ON_BOTH},
    {"bad_words", is_off, "", ON_BOTH},
    {"chat_template", is_off, "", ON_BOTH},
    {"functions", is_off, "", ON_BOTH},
    {"guided_grammar", is_off, "", ON_BOTH},
    {"guided_regex", is_off, "", ON_BOTH},
    {"logits_processors", is_off, "", ON_BOTH},
    {"prompt_embeds", is_off, "", ON_BOTH},
    {"prompt_logprobs", is_off, "", ON_BOTH},
    {"suffix", is_off, "", ON_BOTH},
    {"truncate_prompt_tokens", is_off, "", ON_BOTH},
    {"use_beam_search", is_off, "", ON_BOTH},
    {"web_search_options", is_off, "", ON_BOTH},
};

bool unsupported_check(const fields *request, bool chat)
{
    for (size_t i = 0; i < COUNT_OF(FIELDS); i++) {
        const json_t *value = json_field(request->object, FIELDS[i].name);
        if (value && FIELDS[i].where != (chat ? ON_TEXT : ON_CHAT) && !FIELDS[i].is_harmless(value))
            return API_FAIL(request->err, 400, "unsupported_parameter", FIELDS[i].name,
                            "%s%s is not supported", FIELDS[i].name, FIELDS[i].exception);
    }
    return true;
}
