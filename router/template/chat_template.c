#include "router/template/chat_template.h"

#include <string.h>

#include "base/alloc.h"
#include "base/file.h"
#include "router/template/jinja.h"

enum { MAX_TEMPLATE_BYTES = 1 << 20 };

struct chat_template {
    jinja *usual, *tool_use; /* Either may be NULL. */
    json_t *defaults;
    bool built_in;
};

static bool compile(const char *origin, const char *source, size_t length, jinja **out, error *err)
{
    if (length == 0 || length > MAX_TEMPLATE_BYTES)
        return FAIL(err, "%s: the chat template is %s", origin, length ? "larger than 1 MiB" : "empty");
    jinja_free(*out);
    if (!(*out = jinja_compile(source, length, err)))
        error_prefix(err, "%s", origin);
    return *out != NULL;
}

static bool compile_file(const char *path, jinja **out, error *err)
{
    buf source = {0};
    bool ok = file_read_text(path, MAX_TEMPLATE_BYTES, &source, err) &&
              compile(path, buf_text(&source), source.length, out, err);
    buf_free(&source);
    return ok;
}

static bool compile_optional_file(const char *model_dir, const char *name, jinja **out, error *err)
{
    char *path = xformat("%s/%s", model_dir, name);
    bool ok = !file_exists(path) || compile_file(path, out, err);
    free(path);
    return ok;
}

static bool compile_named(chat_template *t, const char *origin, const char *name, const json_t *source,
                          error *err)
{
    if (!name || !json_is_string(source))
        return FAIL(err, "%s: chat_template must be a string or a list of {name, template} objects", origin);
    jinja **slot = strcmp(name, "default") == 0    ? &t->usual
                   : strcmp(name, "tool_use") == 0 ? &t->tool_use
                                                   : NULL;
    return !slot || compile(origin, json_string_value(source), json_string_length(source), slot, err);
}

static bool has_template(const chat_template *t)
{
    return t->usual || t->tool_use;
}

/* Does nothing if a template has been found already. */
static bool compile_field(chat_template *t, const char *origin, const json_t *config, error *err)
{
    json_t *field = json_object_get(config, "chat_template");
    if (has_template(t) || !field || json_is_null(field))
        return true;
    if (!json_is_array(field) && !json_is_object(field))
        return compile_named(t, origin, "default", field, err);
    for (size_t i = 0; i < json_array_size(field); i++) {
        const json_t *entry = json_array_get(field, i);
        if (!compile_named(t, origin, json_string_value(json_object_get(entry, "name")),
                           json_object_get(entry, "template"), err))
            return false;
    }
    for (void *at = json_object_iter(field); at; at = json_object_iter_next(field, at))
        if (!compile_named(t, origin, json_object_iter_key(at), json_object_iter_value(at), err))
            return false;
    return has_template(t) || FAIL(err, "%s: no chat template is named 'default' or 'tool_use'", origin);
}

/* A special token is a string, or an object with `content`, under a name that ends in "_token". */
static void add_special_tokens(json_t *defaults, json_t *config)
{
    for (void *at = json_object_iter(config); at; at = json_object_iter_next(config, at)) {
        const char *name = json_object_iter_key(at), *suffix = strrchr(name, '_');
        json_t *token = json_object_iter_value(at);
        json_t *text = json_is_object(token) ? json_object_get(token, "content") : token;
        if (suffix && strcmp(suffix, "_token") == 0 && json_is_string(text))
            json_object_set(defaults, name, text);
    }
}

static bool read_optional_json(const char *model_dir, const char *name, json_t **out, error *err)
{
    char *path = xformat("%s/%s", model_dir, name);
    bool ok = !file_exists(path) || (*out = file_read_json(path, err));
    free(path);
    return ok;
}

static bool read_special_tokens(chat_template *t, const char *model_dir, json_t *config, error *err)
{
    json_t *map = NULL;
    /* transformers reads the map only beside the older kind of configuration, which lists no added tokens. */
    if (!json_object_get(config, "added_tokens_decoder") &&
        !read_optional_json(model_dir, "special_tokens_map.json", &map, err))
        return false;
    add_special_tokens(t->defaults, config);
    add_special_tokens(t->defaults, map);
    add_special_tokens(t->defaults, json_object_get(config, "extra_special_tokens"));
    json_decref(map);
    return true;
}

static bool read_templates(chat_template *t, const char *model_dir, const json_t *config, error *err)
{
    json_t *processor = NULL;
    bool ok =
        compile_optional_file(model_dir, "chat_template.jinja", &t->usual, err) &&
        compile_optional_file(model_dir, "additional_chat_templates/tool_use.jinja", &t->tool_use, err) &&
        compile_field(t, "tokenizer_config.json", config, err) &&
        (has_template(t) || read_optional_json(model_dir, "chat_template.json", &processor, err)) &&
        compile_field(t, "chat_template.json", processor, err);
    json_decref(processor);
    return ok;
}

static chat_template *create_empty(void)
{
    chat_template *t = xcalloc(1, sizeof *t);
    /* transformers always passes these, and templates tell None from undefined. */
    t->defaults = json_pack("{s:n, s:n, s:b}", "tools", "documents", "add_generation_prompt", false);
    return t;
}

chat_template *chat_template_create(const char *source, const json_t *variables)
{
    chat_template *t = create_empty();
    error unused;
    CHECK(compile("built in", source, strlen(source), &t->usual, &unused));
    json_object_update(t->defaults, (json_t *)variables);
    t->built_in = true;
    return t;
}

const char *chat_template_source(const chat_template *t)
{
    return t->usual && !t->built_in ? jinja_source(t->usual) : NULL;
}

bool chat_template_load(const char *model_dir, const char *override_path, chat_template **out, error *err)
{
    chat_template *t = create_empty();
    json_t *config = NULL;
    bool ok = read_optional_json(model_dir, "tokenizer_config.json", &config, err) &&
              read_special_tokens(t, model_dir, config, err) &&
              (override_path ? compile_file(override_path, &t->usual, err)
                             : read_templates(t, model_dir, config, err));
    json_decref(config);
    *out = ok && has_template(t) ? t : NULL;
    if (!*out)
        chat_template_free(t);
    return ok;
}

void chat_template_free(chat_template *t)
{
    if (!t)
        return;
    jinja_free(t->usual);
    jinja_free(t->tool_use);
    json_decref(t->defaults);
    free(t);
}

bool chat_template_render(const chat_template *t, const json_t *variables, buf *out, error *err)
{
    const json_t *tools = json_object_get(variables, "tools");
    const jinja *chosen = t->tool_use && tools && !json_is_null(tools) ? t->tool_use : t->usual;
    if (!chosen)
        return FAIL(err, "the model has a chat template only for requests with tools");
    return jinja_render(chosen, variables, t->defaults, out, err);
}
