#include "router/api/request.h"
#include "router/api/budget.h"

#include <limits.h>

#include "base/macros.h"
#include "base/random.h"

enum { DEFAULT_TEXT_TOKENS = 16, MAX_SALT_BYTES = 4096, NO_SEED = -1 };

static bool read_limit(const fields *request, api_request *r)
{
    static const char *const NAMES[] = {"max_tokens", "max_completion_tokens"}; /* the later one wins */
    int limit = 0;
    if (!field_flag(request, "echo", &r->echo))
        return false;
    for (size_t i = 0; i < COUNT_OF(NAMES); i++) {
        if (!field_int(request, NAMES[i], r->echo ? 0 : 1, INT_MAX, &limit))
            return false;
        if (json_field(request->object, NAMES[i]))
            r->max_tokens_field = NAMES[i];
    }
    r->echo_only = r->max_tokens_field && !limit;
    r->sampling.max_tokens = r->echo_only ? 1 : limit;
    if (r->max_tokens_field && r->sampling.min_tokens > r->sampling.max_tokens)
        return FIELD_FAIL(request, "min_tokens", "must not exceed %s", r->max_tokens_field);
    return true;
}

static bool read_stops(const fields *request, stop_set *stops)
{
    const json_t *given = json_field(request->object, "stop");
    size_t count = json_is_array(given) ? json_array_size(given) : given != NULL;
    if (count > MAX_STOP_STRINGS)
        return FIELD_FAIL(request, "stop", "may hold at most %d strings", MAX_STOP_STRINGS);
    for (size_t i = 0; i < count; i++) {
        const json_t *stop = json_is_array(given) ? json_array_get(given, i) : given;
        size_t length = json_string_length(stop);
        if (!json_is_string(stop) || length > MAX_STOP_BYTES)
            return FIELD_FAIL(request, "stop", "must be a string of at most %d bytes, or a list of them",
                              MAX_STOP_BYTES);
        if (length)
            stop_set_add(stops, json_string_value(stop), length);
    }
    return field_flag(request, "include_stop_str_in_output", &stops->kept);
}

static bool read_delivery(const fields *request, api_request *r)
{
    fields stream_options;
    r->skip_special_tokens = true;
    return field_flag(request, "stream", &r->stream) &&
           field_object(request, "stream_options", &stream_options) &&
           field_flag(&stream_options, "include_usage", &r->include_usage) &&
           field_flag(&stream_options, "continuous_usage_stats", &r->continuous_usage) &&
           field_flag(request, "return_token_ids", &r->return_token_ids) &&
           field_flag(request, "return_tokens_as_token_ids", &r->tokens_as_ids) &&
           field_flag(request, "skip_special_tokens", &r->skip_special_tokens);
}

static bool read_scheduling(const fields *request, api_request *r)
{
    const json_t *salt = NULL;
    if (!field_int64(request, "priority", &r->priority) || !field_string(request, "cache_salt", &salt))
        return false;
    if (json_string_length(salt) > MAX_SALT_BYTES)
        return FIELD_FAIL(request, "cache_salt", "may be at most %d bytes long", MAX_SALT_BYTES);
    buf_append(&r->cache_salt, json_string_value(salt), json_string_length(salt));
    return true;
}

static const char *prompt_field(const api_request *r)
{
    return r->kind == API_CHAT ? "messages" : "prompt";
}

static bool read_text_prompt(const served_model *m, const fields *request, const json_t *value,
                             api_prompt *out)
{
    return prompt_from_value(m, request, value, &out->tokens) &&
           images_check_placeholders(m, &out->images, &out->tokens, request, "prompt");
}

/* Keeps the last tokens. -1 asks for as many as the model's context holds. */
static bool truncate_prompt(const served_model *m, const fields *request, const api_request *r, api_prompt *p)
{
    static const char KEY[] = "truncate_prompt_tokens";
    int most = INT_MAX;
    if (!field_int(request, KEY, -1, INT_MAX, &most))
        return false;
    if (most < 0)
        most = MAX(1, m->config.max_context - (int)MAX(1, r->sampling.max_tokens));
    if (p->tokens.count <= (size_t)most)
        return true;
    if (p->images.sources.count)
        return FIELD_FAIL(request, KEY, "cannot cut a prompt that has images");
    memmove(p->tokens.items, p->tokens.items + p->tokens.count - most, most * sizeof *p->tokens.items);
    p->tokens.count = most;
    buf_truncate(&p->text, 0);
    return true;
}

static bool read_prompts(const served_model *m, const fields *request, api_request *r)
{
    int64_t seed = NO_SEED;
    r->n = 1;
    if (!field_int64(request, "seed", &seed) || !field_int(request, "n", 1, MAX_CHOICES, &r->n))
        return false;
    const json_t *given = json_field(request->object, "prompt"), *first = json_array_get(given, 0);
    bool several = r->kind == API_TEXT && (json_is_string(first) || json_is_array(first));
    size_t count = several ? json_array_size(given) : 1;
    if (count * (size_t)r->n > MAX_CHOICES)
        return FIELD_FAIL(request, "prompt", "count times n must not exceed %d", MAX_CHOICES);
    for (size_t i = 0; i < count; i++) {
        vec_push(&r->prompts, (api_prompt){.seed = seed == NO_SEED ? random_id() : (uint64_t)seed});
        api_prompt *out = &r->prompts.items[i];
        const json_t *prompt = several ? json_array_get(given, i) : given;
        if (r->kind == API_CHAT ? !prompt_from_chat(m, request, out)
                                : !read_text_prompt(m, request, prompt, out))
            return false;
        if (r->echo)
            buf_append(&out->text, json_string_value(prompt), json_string_length(prompt));
        if (!truncate_prompt(m, request, r, out))
            return false;
        if (!out->tokens.count)
            return FIELD_FAIL(request, prompt_field(r), "must come to at least one token");
    }
    return true;
}

static bool read_prompt_logprobs(const served_model *m, const fields *request, api_request *r)
{
    static const char KEY[] = "prompt_logprobs";
    r->n_top_shown = r->sampling.top_logprobs;
    r->n_top_of_prompt = -1;
    if (!json_is_false(json_field(request->object, KEY)) &&
        !field_int(request, KEY, 0, MIN(MAX_TOP_LOGPROBS_ASKED, m->config.vocab), &r->n_top_of_prompt))
        return false;
    r->sampling.top_logprobs = MAX(r->n_top_shown, r->n_top_of_prompt);
    return r->n_top_of_prompt < 0 || (!r->stream && !r->prompts.items[0].images.sources.count) ||
           FIELD_FAIL(request, KEY, "cannot go with %s", r->stream ? "stream" : "images");
}

static bool read_fields(const served_model *m, const fields *request, api_request *r)
{
    const char *name = served_model_read_name(m, request);
    if (!name)
        return false;
    r->model_name = xstrdup(name);
    api_set api = r->kind == API_CHAT ? ON_CHAT : ON_TEXT;
    known_fields_list_ignored(request->object, api, r->ignored_fields);
    /* The prompt and the grammar come last because they cost the most. */
    return known_fields_check(request, api) && sampling_read(m, request, r->kind == API_CHAT, &r->sampling) &&
           read_limit(request, r) && read_stops(request, &r->stops) && read_delivery(request, r) &&
           read_scheduling(request, r) && read_prompts(m, request, r) &&
           read_prompt_logprobs(m, request, r) &&
           reply_shape_read(m, request, r->kind == API_CHAT ? &r->prompts.items[0].tokens : NULL,
                            &r->sampling, &r->shape);
}

api_request *api_request_read(const served_model *m, api_kind kind, const fields *request)
{
    api_request *r = xcalloc(1, sizeof *r);
    r->kind = kind;
    if (read_fields(m, request, r))
        return r;
    api_request_free(r);
    return NULL;
}

void api_request_free(api_request *r)
{
    if (!r)
        return;
    for (size_t i = 0; i < r->prompts.count; i++)
        prompt_free(&r->prompts.items[i]);
    reply_shape_free(&r->shape);
    vec_free(&r->prompts);
    sampling_free(&r->sampling);
    stop_set_free(&r->stops);
    buf_free(&r->cache_salt);
    json_decref(r->kept);
    free(r->model_name);
    free(r);
}

static size_t longest_prompt(const api_request *r)
{
    size_t longest = 0;
    for (size_t i = 0; i < r->prompts.count; i++)
        longest = MAX(longest, r->prompts.items[i].tokens.count);
    return longest;
}

/* LiteLLM and agents look for the first words to know when to shorten a chat, and LangChain for the last. */
#define OVERFLOW(cause)                                                                                      \
    "This model's maximum context length is %u tokens. However, " cause " (context_length_exceeded)"

bool api_request_has_room(const api_request *r, uint32_t max_context, api_error *err)
{
    return longest_prompt(r) < max_context ||
           API_FAIL(
               err, 400, "context_length_exceeded", prompt_field(r),
               OVERFLOW("your request has %zu input tokens, which leave no room for a reply. Shorten the %s"),
               max_context, longest_prompt(r), prompt_field(r));
}

void api_request_loosen_limit(api_request *r, uint32_t max_context)
{
    if (r->kind == API_CHAT && longest_prompt(r) + r->sampling.max_tokens > max_context) {
        r->sampling.max_tokens = 0;
        r->max_tokens_field = NULL;
    }
}

bool api_request_fits(const api_request *r, uint32_t max_context, api_error *err)
{
    if (!api_request_has_room(r, max_context, err))
        return false;
    size_t longest = longest_prompt(r);
    const char *field = r->max_tokens_field ? r->max_tokens_field : "min_tokens";
    uint32_t wanted = MAX(r->sampling.max_tokens, r->sampling.min_tokens);
    if (longest + wanted > max_context)
        return API_FAIL(err, 400, "context_length_exceeded", field,
                        OVERFLOW("%s is %u, and the prompt's %zu tokens leave room for %zu"), max_context,
                        field, wanted, longest, max_context - longest);
    return budget_check_request(r, err);
}

Wire__Sampling api_request_sampling(const api_request *r, size_t choice, uint32_t max_context)
{
    const api_prompt *prompt = api_request_prompt(r, choice);
    Wire__Sampling sampling = r->sampling;
    sampling.seed = random_at(prompt->seed, choice % (size_t)r->n);
    if (r->kind == API_TEXT && !sampling.max_tokens)
        sampling.max_tokens =
            MIN(MAX(DEFAULT_TEXT_TOKENS, sampling.min_tokens), max_context - (uint32_t)prompt->tokens.count);
    return sampling;
}
