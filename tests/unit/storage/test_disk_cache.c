#include <glob.h>
#include <sched.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/macros.h"
#include "storage/disk_cache.h"
#include "storage/disk_catalog.h"
#include "storage/disk_usage.h"
#include "tests/unit/scratch.h"

enum { PAGE_BYTES = 6000, FILE_BYTES = 3 * PAGE_FILE_BLOCK, ROOM = 4 };

static _Alignas(PAGE_FILE_BLOCK) uint8_t page[2 * PAGE_FILE_BLOCK];
static error err;

static page_file_kind kind_of(uint8_t share)
{
    return (page_file_kind){.share = {{share}}, .page_bytes = PAGE_BYTES};
}

static void fill(int number)
{
    for (int i = 0; i < PAGE_BYTES; i++)
        page[i] = (uint8_t)(i % 251 + number);
}

static disk_cache *open_cache(const char *folder, uint8_t share, mailbox *changes)
{
    disk_cache *d = disk_cache_open(&(disk_cache_config){.folder = folder,
                                                         .limit_bytes = (uint64_t)ROOM * FILE_BYTES,
                                                         .kind = kind_of(share),
                                                         .changes = changes},
                                    &err);
    assert_ok(d, err);
    disk_cache_refresh(d);
    return d;
}

#define KEY(number) (&(digest){{0, (uint8_t)(number)}})

static void put(disk_cache *d, int number)
{
    fill(number);
    assert_ok(disk_cache_write(d, KEY(number), page, &err), err);
}

static void assert_holds(int number)
{
    for (int i = 0; i < PAGE_BYTES; i++)
        assert_int_equal(page[i], (uint8_t)(i % 251 + number));
}

static bool has(const disk_cache *d, int number)
{
    memset(page, 0, sizeof page);
    if (!disk_cache_read(d, KEY(number), page))
        return false;
    assert_holds(number);
    return true;
}

static disk_catalog scan(const char *folder, char **first_path)
{
    char *root = xformat("%s/baton-kv", folder);
    disk_catalog c = disk_catalog_scan(root);
    if (first_path)
        *first_path = disk_entry_path(root, &c.entries.items[0]);
    vec_free(&c.entries);
    free(root);
    return c;
}

/* tests/fixtures/make_page_file.py wrote it from the manual's description. */
static void a_file_of_version_1_opens_and_is_what_this_build_writes(void **state)
{
    static const char FIXTURE[] = "tests/data/disk-cache/version-1";
    page_file_kind kind = kind_of(1);
    fill(7);
    char *path = xformat("%s/page", (char *)*state);
    buf written = {0}, fixture = {0};
    assert_ok(page_file_write(path, &kind, KEY(7), page, &err) &&
                  file_read_text(path, FILE_BYTES, &written, &err) &&
                  file_read_text(FIXTURE, FILE_BYTES, &fixture, &err),
              err);
    assert_int_equal(written.length, fixture.length);
    assert_memory_equal(written.data, fixture.data, fixture.length);
    memset(page, 0, sizeof page);
    assert_true(page_file_read(path, &kind, KEY(7), page));
    assert_holds(7);
    buf_free(&written);
    buf_free(&fixture);
    free(path);
}

static void a_file_that_is_torn_damaged_or_anothers_is_a_miss(void **state)
{
    disk_cache *d = open_cache(*state, 1, NULL);
    put(d, 1);
    char *path;
    scan(*state, &path);
    page_file_kind other = kind_of(2), own = kind_of(1);
    assert_false(page_file_read(path, &other, KEY(1), page) || page_file_read(path, &own, KEY(2), page));
    FILE *file = fopen(path, "r+be");
    for (long at = 0; at < PAGE_FILE_BLOCK + PAGE_BYTES; at += at < 100 ? 7 : 397) {
        for (int pass = 0; pass < 2; pass++) {
            fseek(file, at, SEEK_SET);
            int byte = fgetc(file);
            fseek(file, at, SEEK_SET);
            fputc(byte ^ 0x10, file);
            fflush(file);
            assert_int_equal(has(d, 1), pass);
        }
    }
    fclose(file);
    assert_true(truncate(path, FILE_BYTES - PAGE_FILE_BLOCK) == 0 && !has(d, 1));
    assert_true(unlink(path) == 0 && !has(d, 1));
    assert_true(mkfifo(path, 0600) == 0 && !has(d, 1));
    put(d, 1);
    assert_true(has(d, 1));
    assert_ok(disk_cache_erase(d, KEY(1), &err), err);
    assert_false(has(d, 1));
    free(path);
    disk_cache_close(d);
}

/* Another user may put a folder in the place of one that was deleted. */
static void another_users_file_is_a_miss(void **state)
{
    if (geteuid()) {
        print_message("skipped: only root can give a file away\n");
        skip();
    }
    disk_cache *d = open_cache(*state, 1, NULL);
    put(d, 1);
    char *path;
    scan(*state, &path);
    assert_true(has(d, 1) && chown(path, 1, -1) == 0);
    assert_false(has(d, 1));
    free(path);
    disk_cache_close(d);
}

static void workers_of_any_model_share_one_size_and_the_least_recently_used_go(void **state)
{
    disk_cache *old = open_cache(*state, 1, NULL), *one = open_cache(*state, 2, NULL),
               *two = open_cache(*state, 2, NULL);
    for (int number = 0; number < ROOM; number++)
        put(old, number);
    for (int number = 0; number < 20; number++) {
        put(number % 2 ? one : two, number);
        assert_true(disk_cache_touch(one, KEY(0)));
        assert_int_equal(scan(*state, NULL).bytes, ROOM * FILE_BYTES);
    }
    assert_true(has(two, 0) && has(two, 19) && has(one, 18) && !has(one, 10) && !has(old, ROOM - 1));
    disk_cache_close(old);
    disk_cache_close(one);
    disk_cache_close(two);
}

static void expect_change(mailbox *changes, int number, bool is_there)
{
    disk_change change;
    assert_true(mailbox_take(changes, &change));
    assert_true(digest_equal(&change.key, KEY(number)) && change.is_there == is_there);
}

static void a_worker_hears_what_others_of_its_kind_add_and_remove(void **state)
{
    mailbox *changes = mailbox_create(sizeof(disk_change));
    disk_cache *peer = open_cache(*state, 1, NULL), *stranger = open_cache(*state, 2, NULL);
    put(peer, 1);
    put(stranger, 2);
    disk_cache *d = open_cache(*state, 1, changes);
    expect_change(changes, 1, true);
    assert_ok(disk_cache_clear(stranger, &err), err);
    put(peer, 3);
    disk_cache_refresh(d);
    expect_change(changes, 1, false);
    expect_change(changes, 3, true);
    assert_false(mailbox_take(changes, &(disk_change){0}));
    disk_cache_close(d);
    disk_cache_close(peer);
    disk_cache_close(stranger);
    mailbox_free(changes);
}

static void files_are_private_and_others_in_the_folder_are_left_alone(void **state)
{
    char *root = xformat("%s/baton-kv", (char *)*state), *notes = xformat("%s/notes", root), *path;
    assert_true(mkdir(root, 0755) == 0);
    scratch_write(root, "notes", "mine", 4);
    disk_cache *d = open_cache(*state, 1, NULL);
    put(d, 1);
    scan(*state, &path);
    struct stat status;
    assert_true(stat(root, &status) == 0 && !(status.st_mode & 077));
    assert_true(stat(path, &status) == 0 && !(status.st_mode & 077));
    assert_ok(disk_cache_clear(d, &err), err);
    assert_true(file_exists(notes) && !file_exists(path));
    disk_cache_close(d);
    assert_true(nftw(root, scratch_remove_item, 8, FTW_DEPTH) == 0 && symlink(*state, root) == 0);
    assert_null(disk_cache_open(&(disk_cache_config){.folder = *state, .kind = kind_of(1)}, &err));
    assert_contains(err.message, "is not a folder of this user's own");
    free(path);
    free(notes);
    free(root);
}

static size_t count_folders(const char *root)
{
    char *pattern = xformat("%s/*/", root);
    glob_t found = {0};
    glob(pattern, 0, NULL, &found);
    size_t count = found.gl_pathc;
    globfree(&found);
    free(pattern);
    return count;
}

static void a_flush_holds_beside_a_frozen_worker_and_when_it_is_cut_short(void **state)
{
    char *root = xformat("%s/baton-kv", (char *)*state);
    disk_cache *d = open_cache(*state, 1, NULL);
    put(d, 1);
    disk_usage usage;
    int frozen_fd = disk_usage_lock(root, &usage, &err);
    assert_ok(frozen_fd >= 0 && disk_cache_clear(d, &err), err);
    disk_usage_unlock(frozen_fd, &usage);
    assert_true(!has(d, 1) && count_folders(root) == 0);

    put(d, 2);
    assert_ok(disk_catalog_set_aside(root, &err), err);
    disk_cache_close(d);
    d = open_cache(*state, 1, NULL);
    assert_true(!has(d, 2) && count_folders(root) == 1);
    disk_cache_close(d);
    free(root);
}

static void it_recovers_from_a_full_disk_a_damaged_count_and_a_deleted_folder(void **state)
{
    disk_cache *d = open_cache(*state, 1, NULL);
    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){.rlim_cur = PAGE_FILE_BLOCK, .rlim_max = usual.rlim_max});
    bool is_written = disk_cache_write(d, KEY(1), page, &err);
    setrlimit(RLIMIT_FSIZE, &usual);
    assert_true(!is_written && !scan(*state, NULL).bytes);
    scratch_write(*state, "baton-kv/usage", "a great deal of nonsense here", 29);
    put(d, 1);
    assert_true(nftw(*state, scratch_remove_item, 8, FTW_DEPTH) == 0);
    put(d, 2);
    assert_true(has(d, 2));
    disk_cache_close(d);
}

static void the_oldest_files_make_way_on_a_file_system_that_is_smaller_than_the_cache(void **state)
{
    if (unshare(CLONE_NEWNS) || mount("none", "/", NULL, MS_REC | MS_PRIVATE, NULL) ||
        mount("tmpfs", *state, "tmpfs", 0, "size=32k")) {
        print_message("skipped: it may not mount a file system\n");
        skip();
    }
    disk_cache *d = open_cache(*state, 1, NULL);
    for (int number = 0; number < 2 * ROOM; number++)
        put(d, number);
    assert_true(has(d, 2 * ROOM - 1) && has(d, 2 * ROOM - 2) && !has(d, 2 * ROOM - 3));
    disk_cache_close(d);
    assert_int_equal(umount(*state), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(a_file_of_version_1_opens_and_is_what_this_build_writes),
        scratch_test(a_file_that_is_torn_damaged_or_anothers_is_a_miss),
        scratch_test(another_users_file_is_a_miss),
        scratch_test(workers_of_any_model_share_one_size_and_the_least_recently_used_go),
        scratch_test(a_worker_hears_what_others_of_its_kind_add_and_remove),
        scratch_test(files_are_private_and_others_in_the_folder_are_left_alone),
        scratch_test(a_flush_holds_beside_a_frozen_worker_and_when_it_is_cut_short),
        scratch_test(it_recovers_from_a_full_disk_a_damaged_count_and_a_deleted_folder),
        scratch_test(the_oldest_files_make_way_on_a_file_system_that_is_smaller_than_the_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
