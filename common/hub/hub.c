#include "hub/hub.h"

#include <pwd.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"

enum { MAX_NAME_PART = 96, MAX_FILE_NAME = 200 };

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

bool hub_is_revision(const char *revision)
{
    const char *at = revision;
    for (size_t length; (length = word_length(at)); at += length + 1)
        if (at[length] != '/')
            return !at[length] && strlen(revision) <= MAX_FILE_NAME;
    return false;
}

hub_commit hub_commit_of(const char *folder)
{
    static const char PARENT[] = "/snapshots/";
    hub_commit commit = {0};
    char *path = realpath(folder, NULL);
    size_t length = path ? strlen(path) : 0, tail = strlen(PARENT) + HUB_COMMIT_DIGITS;
    if (length >= tail && !strncmp(path + length - tail, PARENT, strlen(PARENT)) &&
        hub_is_hex(path + length - HUB_COMMIT_DIGITS, HUB_COMMIT_DIGITS))
        memcpy(commit.text, path + length - HUB_COMMIT_DIGITS, HUB_COMMIT_DIGITS);
    free(path);
    return commit;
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
