#include "tests/unit/unit.h"

#include <ftw.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/macros.h"
#include "hub/hub.h"

#define COMMIT "0123456789abcdef0123456789abcdef01234567"
#define OTHER "fedcba9876543210fedcba9876543210fedcba98"
#define REPOSITORY "models--owner--name/"
#define SNAPSHOT REPOSITORY "snapshots/" COMMIT

static char cache[64];
static error err;

static int enter_empty_cache(void **state)
{
    (void)state;
    snprintf(cache, sizeof cache, "/tmp/baton-hub-XXXXXX");
    return !mkdtemp(cache) || chdir(cache) || clearenv() || setenv("HF_HUB_CACHE", cache, 1);
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *at)
{
    (void)info, (void)type, (void)at;
    return remove(path);
}

static int remove_cache(void **state)
{
    (void)state;
    return nftw(cache, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void put(const char *path, const char *text)
{
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        char *folder = xformat("%.*s", (int)(slash - path), path);
        mkdir(folder, 0700);
        free(folder);
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
}

static void put_all_but_weights(void)
{
    put(REPOSITORY "refs/main", COMMIT "\n");
    put(SNAPSHOT "/config.json", "{}");
    put(SNAPSHOT "/tokenizer.json", "{}");
    put(SNAPSHOT "/tokenizer_config.json", "{}");
}

static void assert_ends_with(char *path, const char *end)
{
    assert_ok(path, err);
    assert_string_equal(path + strlen(path) - MIN(strlen(path), strlen(end)), end);
    free(path);
}

static void assert_absent(const char *model, const char *reason)
{
    assert_null(hub_locate_parts((hub_source){.model = model}, HUB_WHOLE_MODEL, &err));
    assert_contains(err.message, reason);
}

static void a_folder_comes_before_a_hub_name(void **state)
{
    (void)state;
    put_all_but_weights();
    put(SNAPSHOT "/model.safetensors", "");
    assert_ends_with(hub_locate_parts((hub_source){.model = "owner/name"}, HUB_WHOLE_MODEL, &err), SNAPSHOT);
    put("owner/name/config.json", "{}");
    assert_ends_with(hub_locate_parts((hub_source){.model = "owner/name"}, HUB_WHOLE_MODEL, &err),
                     "owner/name");
    assert_absent("owner/name/config.json", "is a file");
    assert_absent("./missing", "neither a folder nor a hub name");
}

static void a_missing_model_says_how_to_get_it(void **state)
{
    (void)state;
    assert_absent("owner/name", "run `baton pull owner/name`");
    put(REPOSITORY "refs/main", "../..");
    assert_absent("owner/name", "nor a downloaded model");
}

static void an_interrupted_download_is_not_present(void **state)
{
    (void)state;
    put_all_but_weights();
    assert_absent("owner/name", "the weights are missing");
    assert_ends_with(hub_locate_parts((hub_source){.model = "owner/name"}, HUB_WITHOUT_WEIGHTS, &err),
                     SNAPSHOT);
    put(SNAPSHOT "/model.safetensors.index.json", "{\"weight_map\": {\"a\": \"one\", \"b\": \"two\"}}");
    put(SNAPSHOT "/one", "");
    assert_int_equal(symlink("../../blobs/digest", SNAPSHOT "/two"), 0);
    assert_absent("owner/name", "two is missing");
    put(REPOSITORY "blobs/digest", "");
    assert_ends_with(hub_locate_parts((hub_source){.model = "owner/name"}, HUB_WHOLE_MODEL, &err), SNAPSHOT);
}

static void a_tokenizer_is_needed_unless_the_repository_is_known_to_have_none(void **state)
{
    (void)state;
    put_all_but_weights();
    put(SNAPSHOT "/model.safetensors", "");
    remove(SNAPSHOT "/tokenizer.json");
    assert_absent("owner/name", "tokenizer.json is missing");
    put(REPOSITORY ".no_exist/" COMMIT "/tokenizer.json", "");
    assert_ends_with(hub_locate_parts((hub_source){.model = "owner/name"}, HUB_WHOLE_MODEL, &err), SNAPSHOT);
}

static void put_snapshot(const char *commit)
{
    static const char *const names[] = {"config.json", "tokenizer.json", "tokenizer_config.json"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char *path = xformat(REPOSITORY "snapshots/%s/%s", commit, names[i]);
        put(path, "{}");
        free(path);
    }
}

static char *locate(const char *model, const char *revision)
{
    return hub_locate_parts((hub_source){.model = model, .revision = revision}, HUB_WITHOUT_WEIGHTS, &err);
}

static void a_revision_is_a_commit_or_a_ref(void **state)
{
    (void)state;
    put_all_but_weights();
    assert_null(locate("owner/name", OTHER));
    assert_contains(err.message, "run `baton pull owner/name --revision " OTHER "`");
    put_snapshot(OTHER);
    put(REPOSITORY "refs/refs/pr/3", OTHER);
    assert_ends_with(locate("owner/name", NULL), COMMIT);
    assert_ends_with(locate("owner/name", OTHER), OTHER);
    assert_ends_with(locate("owner/name", "refs/pr/3"), OTHER);
    assert_null(locate("owner/name", "v2"));

    assert_ends_with(locate(SNAPSHOT "/", COMMIT), COMMIT "/");
    assert_null(locate(SNAPSHOT, OTHER));
    assert_contains(err.message, "is a folder");
}

static void without_main_the_one_commit_that_has_no_ref_is_taken(void **state)
{
    (void)state;
    put_snapshot(OTHER);
    put(REPOSITORY "refs/refs/pr/3", OTHER);
    assert_null(locate("owner/name", NULL));
    put_snapshot(COMMIT);
    assert_ends_with(locate("owner/name", NULL), COMMIT);
    assert_null(locate("owner/name", "main"));
    remove(REPOSITORY "refs/refs/pr/3");
    assert_null(locate("owner/name", NULL));
    assert_contains(err.message, "choose one with --revision");
}

static void the_most_specific_variable_places_the_cache(void **state)
{
    (void)state;
    static const char *const steps[][3] = {
        {"HOME", "/me", "/me/.cache/huggingface/hub/models--a--b"},
        {"XDG_CACHE_HOME", "/xdg", "/xdg/huggingface/hub/models--a--b"},
        {"HF_HOME", "~/hf", "/me/hf/hub/models--a--b"},
        {"HF_HUB_CACHE", "/cache", "/cache/models--a--b"},
    };
    clearenv();
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        setenv(steps[i][0], steps[i][1], 1);
        assert_ends_with(hub_repository_folder("a/b"), steps[i][2]);
    }
}

static void names_cannot_leave_their_folder(void **state)
{
    (void)state;
    static const char *const bad[] = {"",     "a",     "a/",     "/a",    "../a",
                                      "a/..", "a/b/c", "a--b/c", "a/b?c", "a/b c"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(hub_is_name(bad[i]));
    static const char *const bad_revisions[] = {"", "..", "/a", "a/", "a/../b", "a//b", "a?b", "a%2Fb"};
    for (size_t i = 0; i < COUNT_OF(bad_revisions); i++)
        assert_false(hub_is_revision(bad_revisions[i]));
    assert_true(hub_is_name("Qwen/Qwen2.5-0.5B_x"));
    put("index.json", "{\"weight_map\": {\"a\": \"../x.safetensors\"}}");
    assert_null(hub_read_shard_names("index.json", &err));
    assert_contains(err.message, "no plain file name");
}

#define in_cache(name) cmocka_unit_test_setup_teardown(name, enter_empty_cache, remove_cache)

int main(void)
{
    const struct CMUnitTest tests[] = {
        in_cache(a_folder_comes_before_a_hub_name),
        in_cache(a_missing_model_says_how_to_get_it),
        in_cache(an_interrupted_download_is_not_present),
        in_cache(a_tokenizer_is_needed_unless_the_repository_is_known_to_have_none),
        in_cache(a_revision_is_a_commit_or_a_ref),
        in_cache(without_main_the_one_commit_that_has_no_ref_is_taken),
        in_cache(the_most_specific_variable_places_the_cache),
        in_cache(names_cannot_leave_their_folder),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
