#include "hub/hub.h"

#include <pwd.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/macros.h"

enum { MAX_NAME_PART = 96, MAX_FILE_NAME = 200, MAX_REF_BYTES = 256 };

/* The length of the leading word: letters, digits and ".-_", starting with neither a dot nor a dash. */
static size_t word_length(const char *text)
{
    if (*text == '.' || *text == '-')
        return 0;
    return strspn(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_");
}

bool hub_is_name(const char *model)
{
    size_t n_owner = word_length(model);
    if (!n_owner || n_owner > MAX_NAME_PART || model[n_owner] != '/')
        return false;
    const char *name = model + n_owner + 1;
    size_t n_name = word_length(name);
    /* "--" stands for the slash in the cache. */
    return n_name && n_name <= MAX_NAME_PART && !name[n_name] && !strstr(model, "--") && !strstr(model, "..");
}

bool hub_is_hex(const char *text, size_t n_digits)
{
    return text && strspn(text, "0123456789abcdef") == n_digits && !text[n_digits];
}

bool hub_is_file_name(const char *name)
{
    size_t length = name ? word_length(name) : 0;
    return length && length <= MAX_FILE_NAME && !name[length];
}

static const char *user_home(void)
{
    const char *home = getenv("HOME");
    if (home && *home)
        return home;
    const struct passwd *user = getpwuid(getuid());
    return user ? user->pw_dir : "";
}

/* The path in a variable followed by `suffix`, or NULL. Like huggingface_hub, expands a leading "~". */
static char *path_from_variable(const char *variable, const char *suffix)
{
    const char *path = getenv(variable);
    if (!path || !*path)
        return NULL;
    bool in_home = path[0] == '~' && (path[1] == '/' || !path[1]);
    return xformat("%s%s%s", in_home ? user_home() : "", path + in_home, suffix);
}

char *hub_home(void)
{
    char *home = path_from_variable("HF_HOME", "");
    if (!home)
        home = path_from_variable("XDG_CACHE_HOME", "/huggingface");
    return home ? home : xformat("%s/.cache/huggingface", user_home());
}

char *hub_repository_folder(const char *name)
{
    char *cache = path_from_variable("HF_HUB_CACHE", "");
    if (!cache)
        cache = path_from_variable("HUGGINGFACE_HUB_CACHE", "");
    char *root = cache ? cache : hub_home();
    int n_owner = (int)strcspn(name, "/");
    char *folder =
        xformat("%s%s/models--%.*s--%s", root, cache ? "" : "/hub", n_owner, name, name + n_owner + 1);
    free(root);
    return folder;
}

json_t *hub_read_shard_names(const char *index_path, error *err)
{
    json_t *index = file_read_json(index_path, err);
    if (!index)
        return NULL;
    json_t *map = json_object_get(index, "weight_map"), *names = json_object(), *shard;
    bool ok = json_object_size(map) || FAIL(err, "%s has no weight_map", index_path);
    const char *tensor;
    json_object_foreach(map, tensor, shard)
    {
        if (hub_is_file_name(json_string_value(shard)))
            json_object_set_new(names, json_string_value(shard), json_null());
        else
            ok = FAIL(err, "%s gives no plain file name for %s", index_path, tensor);
    }
    json_decref(index);
    if (ok)
        return names;
    json_decref(names);
    return NULL;
}

static bool holds(const char *folder, const char *name)
{
    char *path = xformat("%s/%s", folder, name);
    bool found = file_exists(path);
    free(path);
    return found;
}

static bool require(const char *snapshot, const char *name, error *err)
{
    return holds(snapshot, name) || FAIL(err, "%s is missing", name);
}

static bool has_weights(const char *snapshot, error *err)
{
    if (holds(snapshot, "model.safetensors"))
        return true;
    char *path = xformat("%s/model.safetensors.index.json", snapshot);
    json_t *shards = NULL;
    if (file_exists(path))
        shards = hub_read_shard_names(path, err);
    else
        error_set(err, "the weights are missing");
    bool ok = shards != NULL;
    for (void *at = json_object_iter(shards); ok && at; at = json_object_iter_next(shards, at))
        ok = require(snapshot, json_object_iter_key(at), err);
    json_decref(shards);
    free(path);
    return ok;
}

/* huggingface_hub writes refs/main before the files, and may have been asked for only some of them. */
static char *complete_snapshot(const char *repository, const char *commit, hub_parts parts, error *err)
{
    static const char *const tokenizer_files[] = {"tokenizer.json", "tokenizer_config.json"};
    char *snapshot = xformat("%s/snapshots/%s", repository, commit);
    char *known_absent = xformat("%s/.no_exist/%s", repository, commit);
    bool ok = require(snapshot, "config.json", err);
    for (size_t i = 0; ok && i < COUNT_OF(tokenizer_files); i++)
        ok = holds(known_absent, tokenizer_files[i]) || require(snapshot, tokenizer_files[i], err);
    free(known_absent);
    if (ok && (parts == HUB_WITHOUT_WEIGHTS || has_weights(snapshot, err)))
        return snapshot;
    free(snapshot);
    return NULL;
}

static char *locate_in_cache(const char *name, hub_parts parts, error *err)
{
    char *repository = hub_repository_folder(name), *ref = xformat("%s/refs/main", repository), *found = NULL;
    buf commit = {0};
    error cause;
    if (file_read_text(ref, MAX_REF_BYTES, &commit, &cause))
        buf_truncate(&commit, strcspn(buf_text(&commit), "\r\n"));
    if (!hub_is_hex(buf_text(&commit), HUB_COMMIT_DIGITS))
        error_set(err, "%s is neither a folder nor a downloaded model; run `baton pull %s`", name, name);
    else if (!(found = complete_snapshot(repository, buf_text(&commit), parts, &cause)))
        error_set(err, "%s is only partly downloaded (%s); run `baton pull %s`", name, cause.message, name);
    buf_free(&commit);
    free(ref);
    free(repository);
    return found;
}

char *hub_locate_parts(const char *model, hub_parts parts, error *err)
{
    struct stat info;
    bool exists = stat(model, &info) == 0;
    if (exists && S_ISDIR(info.st_mode))
        return xstrdup(model);
    if (!exists && hub_is_name(model))
        return locate_in_cache(model, parts, err);
    if (exists)
        error_set(err, "the model %s is a file; name the folder that holds config.json", model);
    else
        error_set(err, "the model %s is neither a folder nor a hub name such as OWNER/NAME", model);
    return NULL;
}
