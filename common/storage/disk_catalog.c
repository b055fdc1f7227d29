#include "storage/disk_catalog.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/random.h"

#define FLUSHED_SUFFIX ".flushed"

static const int64_t NS_PER_S = 1000000000, ABANDONED_S = 600;
static const char DIGITS[] = "0123456789abcdef";

char *disk_share_path(const char *root, uint64_t share)
{
    return xformat("%s/%016" PRIx64, root, share);
}

char *disk_entry_path(const char *root, const disk_entry *entry)
{
    char hex[SHA256_HEX_SIZE];
    digest_to_hex(&entry->key, hex);
    return xformat("%s/%016" PRIx64 "/%s", root, entry->share, hex);
}

int64_t disk_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * NS_PER_S + now.tv_nsec;
}

bool disk_file_status(int folder_fd, const char *path, uint64_t *bytes, int64_t *modified_ns)
{
    struct stat status;
    if (fstatat(folder_fd, path, &status, AT_SYMLINK_NOFOLLOW) || !S_ISREG(status.st_mode))
        return false;
    *bytes = status.st_size;
    *modified_ns = (int64_t)((uint64_t)status.st_mtim.tv_sec * NS_PER_S + status.st_mtim.tv_nsec);
    return true;
}

static digest parse_key(const char *hex)
{
    digest key = {0};
    for (size_t i = 0; i < 2 * sizeof key; i++)
        key.bytes[i / 2] = (uint8_t)(key.bytes[i / 2] << 4 | (strchr(DIGITS, hex[i]) - DIGITS));
    return key;
}

static bool starts_with_key(const char *name)
{
    return strspn(name, DIGITS) == 2 * sizeof(digest);
}

static void scan_file(disk_catalog *c, int folder_fd, uint64_t share, const char *name)
{
    disk_entry entry = {.share = share};
    uint64_t bytes;
    if (!starts_with_key(name) || !disk_file_status(folder_fd, name, &bytes, &entry.used_ns))
        return;
    const char *suffix = strrchr(name, '.');
    if (!name[2 * sizeof entry.key]) {
        entry.key = parse_key(name);
        vec_push(&c->entries, entry);
        c->bytes += bytes;
    } else if (suffix && strcmp(suffix, UNFINISHED_SUFFIX) == 0) {
        if (entry.used_ns < disk_now_ns() - ABANDONED_S * NS_PER_S)
            unlinkat(folder_fd, name, 0);
        else
            c->bytes += bytes;
    }
}

/* Whether it is a number of 16 digits, and then just that. */
static bool is_folder_name(const char *name, const char *suffix)
{
    size_t n_digits = strspn(name, DIGITS);
    return n_digits == 2 * sizeof(uint64_t) && strcmp(name + n_digits, suffix) == 0;
}

static void scan_share(disk_catalog *c, int root_fd, const char *name)
{
    bool is_flushed = is_folder_name(name, FLUSHED_SUFFIX);
    if (!is_flushed && !is_folder_name(name, ""))
        return;
    int fd = openat(root_fd, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return;
    DIR *folder = fdopendir(fd);
    CHECK(folder);
    uint64_t share = strtoull(name, NULL, 16);
    for (const struct dirent *item; (item = readdir(folder));)
        if (!is_flushed)
            scan_file(c, fd, share, item->d_name);
        else if (starts_with_key(item->d_name))
            unlinkat(fd, item->d_name, 0);
    closedir(folder);
    if (is_flushed)
        unlinkat(root_fd, name, AT_REMOVEDIR);
}

static int by_age(const void *left, const void *right)
{
    const disk_entry *a = left, *b = right;
    return (a->used_ns > b->used_ns) - (a->used_ns < b->used_ns);
}

disk_catalog disk_catalog_scan(const char *root)
{
    disk_catalog c = {0};
    DIR *folder = opendir(root);
    if (!folder)
        return c;
    for (const struct dirent *item; (item = readdir(folder));)
        scan_share(&c, dirfd(folder), item->d_name);
    closedir(folder);
    if (c.entries.count)
        qsort(c.entries.items, c.entries.count, sizeof *c.entries.items, by_age);
    return c;
}

bool disk_catalog_set_aside(const char *root, error *err)
{
    DIR *folder = opendir(root);
    if (!folder)
        return errno == ENOENT || FAIL(err, "cannot flush %s: %s", root, strerror(errno));
    bool ok = true;
    for (const struct dirent *item; (item = readdir(folder));) {
        char *aside = xformat("%016" PRIx64 FLUSHED_SUFFIX, random_id());
        if (is_folder_name(item->d_name, "") && renameat(dirfd(folder), item->d_name, dirfd(folder), aside) &&
            errno != ENOENT)
            ok = FAIL(err, "cannot flush %s/%s: %s", root, item->d_name, strerror(errno));
        free(aside);
    }
    closedir(folder);
    return ok;
}

void disk_catalog_add(disk_catalog *c, disk_entry newest)
{
    size_t n_left = c->entries.count - c->n_taken;
    if (c->n_taken > n_left) {
        memmove(c->entries.items, c->entries.items + c->n_taken, n_left * sizeof newest);
        c->entries.count = n_left;
        c->n_taken = 0;
    }
    vec_push(&c->entries, newest);
}

bool disk_catalog_take_oldest(disk_catalog *c, disk_entry *out)
{
    if (c->n_taken == c->entries.count)
        return false;
    *out = c->entries.items[c->n_taken++];
    return true;
}
