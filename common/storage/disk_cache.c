#include "storage/disk_cache.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/idmap.h"
#include "base/macros.h"
#include "base/random.h"
#include "kv/page_key.h"
#include "storage/disk_catalog.h"
#include "storage/disk_usage.h"

struct disk_cache {
    disk_cache_config config;
    char *root, *own_folder;
    uint64_t share;

    pthread_mutex_t lock; /* for the rest, and taken before the lock on the usage */
    disk_catalog catalog;
    bool has_scanned;
    uint64_t n_changes; /* that the usage would show if nobody else had made any since the last scan */
};

static disk_entry entry_of(const disk_cache *d, const digest *key)
{
    return (disk_entry){.key = *key, .share = d->share, .used_ns = disk_now_ns()};
}

static bool make_folder(const char *path, error *err)
{
    return mkdir(path, 0700) == 0 || errno == EEXIST ||
           FAIL(err, "cannot create %s: %s", path, strerror(errno));
}

/* Before each write, so that the folder may be deleted at any time. Whoever can write in it can change
 * replies, so it must be this user's alone. */
static bool make_folders(const disk_cache *d, error *err)
{
    struct stat status;
    if (!make_folder(d->config.folder, err) || !make_folder(d->root, err))
        return false;
    if (lstat(d->root, &status) || !S_ISDIR(status.st_mode) || status.st_uid != geteuid())
        return FAIL(err, "%s is not a folder of this user's own", d->root);
    if ((status.st_mode & 077) && chmod(d->root, 0700))
        return FAIL(err, "cannot make %s private: %s", d->root, strerror(errno));
    return make_folder(d->own_folder, err);
}

static bool choose_limit(disk_cache *d, error *err)
{
    struct statvfs space;
    if (d->config.limit_bytes)
        return true;
    if (statvfs(d->root, &space))
        return FAIL(err, "cannot measure %s: %s", d->root, strerror(errno));
    uint64_t taken_bytes = (uint64_t)(space.f_blocks - space.f_bfree) * space.f_frsize;
    uint64_t own_bytes = disk_usage_peek(d->root).used_bytes;
    d->config.limit_bytes = ((uint64_t)space.f_bavail * space.f_frsize + MIN(own_bytes, taken_bytes)) / 2;
    return true;
}

disk_cache *disk_cache_open(const disk_cache_config *config, error *err)
{
    disk_cache *d = xmalloc(sizeof *d);
    *d = (disk_cache){
        .config = *config, .root = xformat("%s/baton-kv", config->folder), .lock = PTHREAD_MUTEX_INITIALIZER};
    memcpy(&d->share, &config->kind.share, sizeof d->share);
    d->share += PAGE_FILE_VERSION; /* Builds that share a folder then never replace each other's files. */
    d->own_folder = disk_share_path(d->root, d->share);
    if (make_folders(d, err) && choose_limit(d, err))
        return d;
    disk_cache_close(d);
    return NULL;
}

void disk_cache_close(disk_cache *d)
{
    if (!d)
        return;
    vec_free(&d->catalog.entries);
    free(d->own_folder);
    free(d->root);
    free(d);
}

uint64_t disk_cache_limit_bytes(const disk_cache *d)
{
    return d->config.limit_bytes;
}

static void announce(const disk_cache *d, const disk_entry *entry, bool is_there)
{
    if (d->config.changes && entry->share == d->share)
        mailbox_post(d->config.changes, &(disk_change){.key = entry->key, .is_there = is_there});
}

/* Announces the entries of `c` that `other` lacks. */
static void announce_difference(const disk_cache *d, const disk_catalog *c, const disk_catalog *other,
                                bool is_there)
{
    idmap known = {0};
    for (size_t i = other->n_taken; i < other->entries.count; i++)
        if (other->entries.items[i].share == d->share)
            idmap_put(&known, page_key_short(&other->entries.items[i].key), &other->entries.items[i]);
    for (size_t i = c->n_taken; i < c->entries.count; i++)
        if (!idmap_get(&known, page_key_short(&c->entries.items[i].key)))
            announce(d, &c->entries.items[i], is_there);
    idmap_free(&known);
}

static void count_change(disk_cache *d, disk_usage *usage)
{
    usage->n_changes++;
    d->n_changes++;
}

static void count_removal(disk_cache *d, disk_usage *usage, uint64_t bytes)
{
    usage->used_bytes -= MIN(usage->used_bytes, bytes);
    count_change(d, usage);
}

/* With `spares_touched`, one that has been used since it was listed gets a second chance. */
static void remove_entry(disk_cache *d, disk_usage *usage, disk_entry entry, bool spares_touched)
{
    char *path = disk_entry_path(d->root, &entry);
    uint64_t bytes = 0;
    int64_t listed_ns = entry.used_ns;
    if (disk_file_status(AT_FDCWD, path, &bytes, &entry.used_ns) && spares_touched &&
        entry.used_ns > listed_ns) {
        disk_catalog_add(&d->catalog, entry);
    } else {
        if (unlink(path) == 0)
            count_removal(d, usage, bytes);
        if (spares_touched)
            announce(d, &entry, false);
    }
    free(path);
}

static bool shrink_to(disk_cache *d, disk_usage *usage, uint64_t most_bytes)
{
    for (disk_entry oldest; usage->used_bytes > most_bytes && disk_catalog_take_oldest(&d->catalog, &oldest);)
        remove_entry(d, usage, oldest, true);
    return usage->used_bytes <= most_bytes;
}

static bool make_room(disk_cache *d, disk_usage *usage, uint64_t bytes)
{
    uint64_t limit_bytes = d->config.limit_bytes;
    return shrink_to(d, usage, limit_bytes - MIN(limit_bytes, bytes)) && bytes <= limit_bytes;
}

/* Others go on writing meanwhile. What they add may be counted twice, until the scan that it causes. */
static void scan(disk_cache *d)
{
    disk_usage before = disk_usage_peek(d->root), usage;
    disk_catalog found = disk_catalog_scan(d->root);
    if (d->config.changes) {
        announce_difference(d, &d->catalog, &found, false);
        announce_difference(d, &found, &d->catalog, true);
    }
    vec_free(&d->catalog.entries);
    d->catalog = found;
    d->has_scanned = true;
    d->n_changes = before.n_changes;
    error ignored; /* The next write reports it. */
    int fd = disk_usage_lock(d->root, &usage, &ignored);
    if (fd < 0)
        return;
    usage.used_bytes = found.bytes + (usage.added_bytes - MIN(usage.added_bytes, before.added_bytes));
    make_room(d, &usage, 0);
    disk_usage_unlock(fd, &usage);
}

void disk_cache_refresh(disk_cache *d)
{
    pthread_mutex_lock(&d->lock);
    if (!d->has_scanned || disk_usage_peek(d->root).n_changes != d->n_changes)
        scan(d);
    pthread_mutex_unlock(&d->lock);
}

/* Fails only without the lock. */
static bool try_reserve(disk_cache *d, uint64_t bytes, bool *fits, error *err)
{
    disk_usage usage;
    int fd = disk_usage_lock(d->root, &usage, err);
    if (fd < 0)
        return false;
    if ((*fits = make_room(d, &usage, bytes))) {
        usage.used_bytes += bytes;
        usage.added_bytes += bytes;
    }
    disk_usage_unlock(fd, &usage);
    return true;
}

/* If the files that it knows do not make room, it looks for others. */
static bool reserve(disk_cache *d, uint64_t bytes, error *err)
{
    bool fits = false;
    if (d->has_scanned && !try_reserve(d, bytes, &fits, err))
        return false;
    if (fits)
        return true;
    scan(d);
    return try_reserve(d, bytes, &fits, err) &&
           (fits || FAIL(err, "%s has no room for a page within its size", d->root));
}

/* Only now can others see a change, so only now does it count. */
static void settle(disk_cache *d, uint64_t unused_bytes)
{
    disk_usage usage;
    error ignored;
    int fd = disk_usage_lock(d->root, &usage, &ignored);
    if (fd < 0)
        return;
    count_removal(d, &usage, unused_bytes);
    disk_usage_unlock(fd, &usage);
}

static bool remove_oldest(disk_cache *d)
{
    disk_usage usage;
    error ignored;
    int fd = disk_usage_lock(d->root, &usage, &ignored);
    if (fd < 0)
        return false;
    bool has_shrunk = usage.used_bytes && shrink_to(d, &usage, usage.used_bytes - 1);
    disk_usage_unlock(fd, &usage);
    return has_shrunk;
}

/* The file system may fill before the cache does. */
static bool write_part(disk_cache *d, const char *part, const digest *key, const void *page, error *err)
{
    while (!page_file_write(part, &d->config.kind, key, page, err)) {
        bool is_full = errno == ENOSPC || errno == EDQUOT;
        unlink(part);
        if (!is_full || !remove_oldest(d))
            return false;
    }
    return true;
}

/* A file appears whole or not at all. It is not synced, since its checksum catches what a crash tears. */
static bool write_new(disk_cache *d, const digest *key, const void *page, error *err)
{
    uint64_t bytes = page_file_bytes(&d->config.kind);
    if (!make_folders(d, err) || !reserve(d, bytes, err))
        return false;
    disk_entry entry = entry_of(d, key);
    char *path = disk_entry_path(d->root, &entry);
    char *part = xformat("%s.%016" PRIx64 UNFINISHED_SUFFIX, path, random_id());
    bool ok = write_part(d, part, key, page, err) &&
              (rename(part, path) == 0 || FAIL(err, "cannot create %s: %s", path, strerror(errno)));
    if (ok)
        disk_catalog_add(&d->catalog, entry_of(d, key));
    else
        unlink(part);
    settle(d, ok ? 0 : bytes);
    free(part);
    free(path);
    return ok;
}

bool disk_cache_write(disk_cache *d, const digest *key, const void *page, error *err)
{
    if (disk_cache_touch(d, key))
        return true;
    pthread_mutex_lock(&d->lock);
    bool ok = write_new(d, key, page, err);
    pthread_mutex_unlock(&d->lock);
    return ok;
}

bool disk_cache_read(const disk_cache *d, const digest *key, void *page)
{
    disk_entry entry = entry_of(d, key);
    char *path = disk_entry_path(d->root, &entry);
    bool ok = page_file_read(path, &d->config.kind, key, page);
    free(path);
    return ok;
}

/* The kernel's own idea of now is too coarse to keep a prompt's pages in order. */
bool disk_cache_touch(const disk_cache *d, const digest *key)
{
    disk_entry entry = entry_of(d, key);
    char *path = disk_entry_path(d->root, &entry);
    struct timespec times[2] = {{.tv_nsec = UTIME_OMIT}};
    clock_gettime(CLOCK_REALTIME, &times[1]);
    uint64_t bytes;
    bool ok = disk_file_status(AT_FDCWD, path, &bytes, &entry.used_ns) &&
              utimensat(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW) == 0;
    free(path);
    return ok;
}

bool disk_cache_erase(disk_cache *d, const digest *key, error *err)
{
    pthread_mutex_lock(&d->lock);
    disk_usage usage;
    int fd = disk_usage_lock(d->root, &usage, err);
    if (fd >= 0) {
        remove_entry(d, &usage, entry_of(d, key), false);
        disk_usage_unlock(fd, &usage);
    }
    pthread_mutex_unlock(&d->lock);
    return fd >= 0;
}

/* The first step waits for no lock, so neither a frozen worker nor a long scan holds it up. */
bool disk_cache_clear(disk_cache *d, error *err)
{
    bool ok = disk_catalog_set_aside(d->root, err);
    pthread_mutex_lock(&d->lock);
    scan(d);
    settle(d, 0);
    pthread_mutex_unlock(&d->lock);
    return ok;
}
