#include "deploy/baton/cli/pull.h"

#include "base/file.h"
#include "base/macros.h"
#include "deploy/baton/cli/commands.h"
#include "deploy/baton/cli/store.h"
#include "model/families/draft_models.h"
#include "model/families/table.h"
#include "options/flags.h"
#include "options/options.h"
#include "tokenizer/tokenizer.h"

typedef VEC(const remote_file *) file_vec;

typedef struct {
    hub_source source;
    bool verify, no_weights;
} pull_settings;

static const flag FLAGS[] = {
    {"revision", "REV", FLAG_TEXT, offsetof(pull_settings, source.revision), .is_valid = hub_is_revision,
     .help = "The branch, tag or commit; by default, main"},
    {"verify", NULL, FLAG_SWITCH, offsetof(pull_settings, verify),
     .help = "Also check files that are already there, and replace damaged ones"},
    {"no-weights", NULL, FLAG_SWITCH, offsetof(pull_settings, no_weights),
     .help = "Fetch only the configuration and tokenizer, which is all that a router needs"},
};

static const command PULL = {
    .name = "baton pull",
    .summary =
        "Downloads a model or a drafter into the standard Hugging Face cache, and prints its folder. Run it\n"
        "again to resume or to update. The default is " DEFAULT_MODEL ".\n"
        "It honours HF_TOKEN, HF_ENDPOINT, HF_HUB_CACHE, HF_HOME and HF_HUB_OFFLINE.\n",
    .flags = FLAGS,
    .n_flags = COUNT_OF(FLAGS),
    .operand = "[OWNER/NAME]",
    .operand_offset = offsetof(pull_settings, source.model),
};

static bool add_descriptions(store *s, error *err)
{
    static const char *const names[] = {
        "config.json",
        "generation_config.json",
        "hf_quant_config.json",
        "preprocessor_config.json",
        "processor_config.json",
        "tokenizer.json",
        "tiktoken.model",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "chat_template.json",
        "additional_chat_templates/tool_use.jinja",
        "encoding/encoding_dsv32.py",
        "encoding/encoding_dsv4.py",
    };
    if (!remote_find(s->remote, "config.json"))
        return FAIL(err, "it has no config.json, so it is not a transformers checkpoint");
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const remote_file *file = remote_find(s->remote, names[i]);
        if (!(file ? store_add(s, &file, 1, err) : store_mark_absent(s, names[i], err)))
            return false;
    }
    return true;
}

static bool list_shards(store *s, const remote_file *index, file_vec *shards, error *err)
{
    char *path = xformat("%s/%s", s->snapshot, index->name);
    json_t *names = store_add(s, &index, 1, err) ? hub_read_shard_names(path, err) : NULL;
    bool ok = names != NULL;
    for (void *at = json_object_iter(names); ok && at; at = json_object_iter_next(names, at)) {
        const remote_file *shard = remote_find(s->remote, json_object_iter_key(at));
        ok = shard || FAIL(err, "its index names %s, which it does not have", json_object_iter_key(at));
        vec_push(shards, shard);
    }
    json_decref(names);
    free(path);
    return ok;
}

static bool check_tokenizer(const char *folder, error *err)
{
    char *path = tokenizer_path(folder);
    tokenizer *t = NULL;
    bool ok = !file_exists(path) || (t = tokenizer_load(path, err));
    if (t)
        tokenizer_free(t);
    free(path);
    return ok;
}

/* Better to refuse a model before its gigabytes than after them. A chat template is no reason to, since
 * --chat-template can replace it. */
static bool check_support(const char *folder, error *err)
{
    model_config config;
    if (draft_model_is_in(folder))
        return draft_model_config_load(folder, NULL, &config, err);
    return model_config_load(folder, NULL, &config, err) && check_tokenizer(folder, err);
}

static bool add_weights(store *s, error *err)
{
    if (!check_support(s->snapshot, err))
        return false;
    const remote_file *whole = remote_find(s->remote, "model.safetensors");
    const remote_file *index = remote_find(s->remote, "model.safetensors.index.json");
    if (whole)
        return store_add(s, &whole, 1, err);
    if (!index)
        return FAIL(err, "it has no weights in the safetensors format");
    file_vec shards = {0};
    bool ok = list_shards(s, index, &shards, err) && store_add(s, shards.items, shards.count, err);
    vec_free(&shards);
    return ok;
}

static char *download_model(hub_source source, hub_parts parts, bool verify, error *err)
{
    const char *name = source.model;
    remote r = {0};
    store s = {0};
    bool ok = remote_open(&r, source, err) && store_open(&s, &r, verify, err);
    if (ok)
        fprintf(stderr, "Pulling %s at commit %.12s\n", name, r.commit);
    ok = ok && add_descriptions(&s, err) && (parts == HUB_WITHOUT_WEIGHTS || add_weights(&s, err)) &&
         store_publish(&s, err);
    char *folder = ok ? xstrdup(s.snapshot) : NULL;
    if (!ok)
        error_prefix(err, "cannot pull %s", name);
    store_close(&s);
    remote_close(&r);
    return folder;
}

static bool is_offline(void)
{
    static const char *const words_for_yes[] = {"1", "on", "yes", "true"};
    const char *value = getenv("HF_HUB_OFFLINE");
    for (size_t i = 0; value && i < COUNT_OF(words_for_yes); i++) {
        if (strcasecmp(value, words_for_yes[i]) == 0)
            return true;
    }
    return false;
}

char *pull_if_missing(hub_source source, hub_parts parts, error *err)
{
    char *folder = hub_locate_parts(source, parts, err);
    if (folder || !hub_is_name(source.model) || file_exists(source.model))
        return folder;
    if (!is_offline())
        return download_model(source, parts, false, err);
    error_prefix(err, "HF_HUB_OFFLINE is set");
    return NULL;
}

int pull_command(int argc, char **argv, error *err)
{
    pull_settings s = {0};
    flags_result parsed = flags_parse(&PULL, argc, argv, &s, err);
    if (parsed != FLAGS_RUN)
        return parsed == FLAGS_ANSWERED ? STATUS_OK : STATUS_USAGE;
    if (!s.source.model)
        s.source.model = DEFAULT_MODEL;
    if (!hub_is_name(s.source.model)) {
        error_set(err, "\"%s\" is not a hub name such as " DEFAULT_MODEL, s.source.model);
        return STATUS_USAGE;
    }
    if (s.verify && is_offline()) {
        error_set(err, "--verify needs the hub's checksums, but HF_HUB_OFFLINE is set");
        return STATUS_FAILED;
    }
    hub_parts parts = s.no_weights ? HUB_WITHOUT_WEIGHTS : HUB_WHOLE_MODEL;
    char *folder =
        is_offline() ? pull_if_missing(s.source, parts, err) : download_model(s.source, parts, s.verify, err);
    if (!folder)
        return STATUS_FAILED;
    puts(folder);
    free(folder);
    return STATUS_OK;
}
