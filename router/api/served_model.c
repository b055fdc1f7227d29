#include "router/api/served_model.h"

#include "base/file.h"
#include "base/log.h"
#include "base/macros.h"
#include "model/families/table.h"
#include "router/api/deepseek_chat.h"
#include "router/api/kimi_tools.h"
#include "router/api/tool_listing.h"

enum { MAX_NAME_BYTES = 512 };

static bool load_tokenizer(served_model *m, const char *dir, error *err)
{
    char *path = tokenizer_path(dir);
    bool ok = !file_exists(path) || (m->tokenizer = tokenizer_load(path, err));
    free(path);
    return ok;
}

static void add_end_token(served_model *m, const char *text)
{
    int32_t token = chat_token(m->tokenizer, text);
    if (token >= 0 && token < m->config.vocab)
        vec_push(&m->end_tokens, token);
}

/* As in vLLM: the tokenizer's settings, with each special token as its text. */
static void describe_tokenizer(served_model *m, json_t *settings)
{
    const char *key;
    json_t *value, *info = json_object();
    json_object_foreach(settings, key, value)
    {
        json_t *text = json_object_get(value, "content");
        if (strcmp(key, "added_tokens_decoder") != 0)
            json_object_set(info, key, text ? text : value);
    }
    const char *source = m->chat_template ? chat_template_source(m->chat_template) : NULL;
    json_object_set_new(info, "chat_template", source ? json_string(source) : json_null());
    m->tokenizer_info = json_dumps(info, JSON_COMPACT);
    json_decref(info);
}

/* Some checkpoints name the token that ends a turn only in tokenizer_config.json. */
static bool load_tokenizer_settings(served_model *m, const char *dir, error *err)
{
    vec_append(&m->end_tokens, m->config.eos_tokens, m->config.n_eos_tokens);
    char *path = xformat("%s/tokenizer_config.json", dir);
    json_t *settings = NULL;
    bool ok = !m->tokenizer || !file_exists(path) || (settings = file_read_json(path, err));
    const json_t *eos = json_object_get(settings, "eos_token");
    add_end_token(m, json_string_value(json_is_object(eos) ? json_object_get(eos, "content") : eos));
    describe_tokenizer(m, settings);
    json_decref(settings);
    free(path);
    return ok;
}

/* DeepSeek-V3.2-Exp has V3.2's model_type, but a template of its own in V3.1's format. */
static bool load_template(served_model *m, const char *dir, const char *override_path, error *err)
{
    return chat_template_load(dir, override_path, &m->chat_template, err) &&
           (m->chat_template || deepseek_chat_load(dir, m->config.chat_script, &m->chat_template, err));
}

/* A router needs no weights. But if its folder has them, they say which workers are its own. */
static bool name_weights(served_model *m, const char *dir, const served_model_settings *settings, error *err)
{
    bool random = settings->random_weights;
    m->commit = hub_commit_of(dir);
    safetensors *files = random ? NULL : safetensors_open(dir, &(error){0});
    bool ok = !(files || random) || fingerprint_weights(dir, settings->hf_overrides, files, &m->weights, err);
    safetensors_close(files);
    return ok;
}

void served_model_log_formats(const served_model *m)
{
    const char *script = m->config.chat_script;
    if (!m->chat_template && script)
        log_warn("chats will be refused: " DEEPSEEK_CHAT_MISSING, script);
    if (!m->chat_template)
        return;
    const chat_traits *traits = &m->traits;
    const char *tools = "";
    if (traits->tool_format && !traits->shows_tools)
        tools = "; the chat template does not show tools, so they are listed in the system message";
    else if (!traits->tool_format && !(traits->calls_as_text && traits->shows_tools))
        tools = "; requests that offer tools will be refused";
    log_info("tool format %s, reasoning format %s%s", chat_traits_tool_format(traits),
             chat_traits_reasoning_format(traits), tools);
}

static void read_names(served_model *m, const char *names, const char *model)
{
    char *list = xstrdup(names ? names : ""), *rest;
    for (const char *name = strtok_r(list, ",", &rest); name; name = strtok_r(NULL, ",", &rest)) {
        if (!strcmp(name, "*"))
            m->any_name = true;
        else
            vec_push(&m->names, xstrdup(name));
    }
    free(list);
    if (!m->names.count)
        vec_push(&m->names, xstrdup(model));
}

served_model *served_model_load(const served_model_settings *settings, error *err)
{
    char *dir = hub_locate_parts((hub_source){.model = settings->model, .revision = settings->revision},
                                 HUB_WITHOUT_WEIGHTS, err);
    if (!dir)
        return NULL;
    served_model *m = xcalloc(1, sizeof *m);
    bool ok = model_config_load(dir, settings->hf_overrides, &m->config, err) &&
              name_weights(m, dir, settings, err) && load_tokenizer(m, dir, err) &&
              load_template(m, dir, settings->template_path, err) && load_tokenizer_settings(m, dir, err) &&
              chat_traits_find(m->chat_template, m->tokenizer, settings->tool_format, &m->traits, err);
    free(dir);
    if (!ok) {
        served_model_free(m);
        return NULL;
    }
    const tool_format *calls = tool_listing_format(&m->traits, true);
    for (size_t i = 0; i < COUNT_OF(calls->end_tokens); i++)
        add_end_token(m, calls->end_tokens[i]);
    model_config_describe(&m->config, m->description, sizeof m->description);
    m->tools_writer = kimi_tools_writer(m->chat_template);
    m->template_defaults =
        settings->template_defaults ? json_loads(settings->template_defaults, 0, NULL) : NULL;
    m->allow_control_tokens = settings->allow_control_tokens;
    m->random_weights = settings->random_weights;
    m->processed_logprobs = settings->processed_logprobs;
    m->image_memory_mib = settings->image_memory_mib;
    m->max_images = settings->max_images;
    m->max_image_tokens = settings->max_image_tokens;
    read_names(m, settings->names, settings->model);
    return m;
}

void served_model_free(served_model *m)
{
    if (!m)
        return;
    for (size_t i = 0; i < m->names.count; i++)
        free(m->names.items[i]);
    vec_free(&m->names);
    vec_free(&m->end_tokens);
    free(m->tokenizer_info);
    json_decref(m->template_defaults);
    chat_template_free(m->chat_template);
    chat_template_free(m->tools_writer);
    if (m->tokenizer)
        tokenizer_free(m->tokenizer);
    free(m);
}

bool served_model_has_name(const served_model *m, const char *name, api_error *err)
{
    for (size_t i = 0; i < m->names.count; i++)
        if (!strcmp(name, m->names.items[i]))
            return true;
    return (m->any_name && strlen(name) <= MAX_NAME_BYTES) ||
           API_FAIL(err, 404, "model_not_found", "model", "model \"%.100s\" is not served here; \"%s\" is",
                    name, m->names.items[0]);
}

const char *served_model_read_name(const served_model *m, const fields *request)
{
    const json_t *name = NULL;
    if (!field_string(request, "model", &name))
        return NULL;
    if (!json_string_length(name))
        return m->names.items[0];
    return served_model_has_name(m, json_string_value(name), request->err) ? json_string_value(name) : NULL;
}
