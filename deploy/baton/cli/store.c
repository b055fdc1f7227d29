#include "deploy/baton/cli/store.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/random.h"
#include "deploy/baton/cli/download.h"
#include "deploy/baton/client/progress.h"

typedef struct {
    char *blob, *partial, *lock;
    char *link, *link_target;
} file_paths;

static file_paths paths_of(const store *s, const remote_file *file)
{
    char *id = file->digest[0] ? xstrdup(file->digest) : xformat("%s-%s", s->remote->commit, file->name);
    char *slash = strchr(id, '/');
    if (slash)
        *slash = '+';
    file_paths paths = {
        .blob = xformat("%s/blobs/%s", s->repository, id),
        .partial = xformat("%s/blobs/%s.incomplete", s->repository, id),
        .lock = xformat("%s/%s.lock", s->locks, id),
        .link = xformat("%s/%s", s->snapshot, file->name),
        .link_target = xformat("%s../../blobs/%s", strchr(file->name, '/') ? "../" : "", id),
    };
    free(id);
    return paths;
}

static void free_paths(file_paths *paths)
{
    free(paths->blob);
    free(paths->partial);
    free(paths->lock);
    free(paths->link);
    free(paths->link_target);
}

/* -1 if there is no such file. */
static int64_t size_of(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 ? info.st_size : -1;
}

/* Makes the folders that lead to `path`. */
static bool make_parents(const char *path, error *err)
{
    char *folder = xstrdup(path);
    bool ok = true;
    for (char *slash = folder; ok && (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        ok = mkdir(folder, 0777) == 0 || errno == EEXIST ||
             FAIL(err, "cannot create %s: %s; HF_HUB_CACHE moves the cache", folder, strerror(errno));
    }
    free(folder);
    return ok;
}

static bool write_text(const char *path, const char *text)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    bool ok = fd >= 0 && write(fd, text, strlen(text)) == (ssize_t)strlen(text) && fsync(fd) == 0;
    if (fd >= 0)
        close(fd);
    return ok;
}

typedef enum { AS_TEXT, AS_LINK } entry_kind;

/* Replaces `path` in one step, so that no reader sees it missing or half written. */
static bool put_entry(const store *s, const char *path, entry_kind kind, const char *content, error *err)
{
    if (!make_parents(path, err))
        return false;
    char *draft = xformat("%s/.new-%016" PRIx64, s->repository, random_id());
    bool ok = (kind == AS_LINK ? symlink(content, draft) == 0 : write_text(draft, content)) &&
              rename(draft, path) == 0;
    if (!ok) {
        error_set(err, "cannot write %s: %s", path, strerror(errno));
        unlink(draft);
    }
    free(draft);
    return ok;
}

bool store_open(store *s, remote *r, bool verify, error *err)
{
    *s = (store){.remote = r, .verify = verify, .repository = hub_repository_folder(r->name)};
    const char *slash = strrchr(s->repository, '/');
    s->locks = xformat("%.*s/.locks%s", (int)(slash - s->repository), s->repository, slash);
    s->snapshot = xformat("%s/snapshots/%s", s->repository, r->commit);
    char *blobs = xformat("%s/blobs/", s->repository);
    bool ok = make_parents(blobs, err);
    free(blobs);
    return ok;
}

void store_close(store *s)
{
    free(s->repository);
    free(s->snapshot);
    free(s->locks);
}

static bool has_room(const store *s, const remote_file *const *files, size_t n_files, error *err)
{
    int64_t needed = 0;
    for (size_t i = 0; i < n_files; i++) {
        file_paths paths = paths_of(s, files[i]);
        int64_t size = files[i]->size, partial = size_of(paths.partial);
        if (size_of(paths.link) != size && size_of(paths.blob) != size && partial < size)
            needed += MIN(size - MAX(partial, 0), INT64_MAX - needed);
        free_paths(&paths);
    }
    struct statvfs disk;
    if (statvfs(s->repository, &disk) != 0 || !disk.f_blocks)
        return true; /* Some file systems do not say; a write will. */
    uint64_t available = (uint64_t)disk.f_bavail * disk.f_frsize;
    return (uint64_t)needed <= available ||
           FAIL(err, "it needs %s more, but the disk of %s has %s free; HF_HUB_CACHE moves the cache",
                format_size(needed).text, s->repository, format_size((int64_t)available).text);
}

/* Returns a descriptor that holds the lock until it is closed, or -1. */
static int take_lock(const char *path, const char *file_name, error *err)
{
    if (!make_parents(path, err))
        return -1;
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0) {
        error_set(err, "cannot open %s: %s", path, strerror(errno));
        return -1;
    }
    /* On a file system without locks, the checksum is the only guard. */
    if (flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        fprintf(stderr, "Waiting for another download of %s\n", file_name);
        flock(fd, LOCK_EX);
    }
    return fd;
}

static bool is_good(const store *s, const remote_file *file, const char *path)
{
    return size_of(path) == file->size && (!s->verify || download_is_intact(file, path));
}

static bool add_missing(store *s, const remote_file *file, const file_paths *paths, error *err)
{
    int lock = take_lock(paths->lock, file->name, err);
    if (lock < 0)
        return false;
    bool ok =
        (is_good(s, file, paths->blob) || download_file(s->remote, file, paths->partial, paths->blob, err)) &&
        put_entry(s, paths->link, AS_LINK, paths->link_target, err);
    close(lock);
    return ok;
}

bool store_add(store *s, const remote_file *const *files, size_t n_files, error *err)
{
    bool ok = has_room(s, files, n_files, err);
    for (size_t i = 0; ok && i < n_files; i++) {
        file_paths paths = paths_of(s, files[i]);
        ok = is_good(s, files[i], paths.link) || add_missing(s, files[i], &paths, err);
        if (!ok)
            error_prefix(err, "%s", files[i]->name);
        free_paths(&paths);
    }
    return ok;
}

bool store_mark_absent(store *s, const char *file_name, error *err)
{
    char *path = xformat("%s/.no_exist/%s/%s", s->repository, s->remote->commit, file_name);
    bool ok = size_of(path) == 0 || put_entry(s, path, AS_TEXT, "", err);
    free(path);
    return ok;
}

bool store_publish(store *s, error *err)
{
    if (!strcmp(s->remote->revision, s->remote->commit))
        return true;
    char *path = xformat("%s/refs/%s", s->repository, s->remote->revision);
    bool ok = put_entry(s, path, AS_TEXT, s->remote->commit, err);
    free(path);
    return ok;
}
