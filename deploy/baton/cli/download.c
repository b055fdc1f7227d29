#include "deploy/baton/cli/download.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <unistd.h>

#include "deploy/baton/client/progress.h"

enum { MAX_DAMAGED_COPIES = 2 };

/* An open file whose first `n_bytes` have gone into `hash`. */
typedef struct {
    const remote_file *file;
    const char *path;
    int fd;
    EVP_MD_CTX *hash;
    int64_t n_bytes;
    bool resuming; /* the next bytes answer a request for a range */
    progress progress;
} copy;

static bool disk_failure(const copy *c, const char *verb, error *err)
{
    bool full = errno == ENOSPC || errno == EDQUOT;
    return FAIL(err, "cannot %s %s: %s%s", verb, c->path, strerror(errno),
                full ? "; free some space, or move the cache with HF_HUB_CACHE" : "");
}

static void restart_hash(copy *c)
{
    bool is_git = c->file->check == CHECK_GIT_SHA1;
    CHECK(EVP_DigestInit_ex(c->hash, is_git ? EVP_sha1() : EVP_sha256(), NULL));
    char header[32];
    if (is_git)
        EVP_DigestUpdate(c->hash, header,
                         snprintf(header, sizeof header, "blob %" PRId64, c->file->size) + 1);
    c->n_bytes = 0;
}

static bool open_and_hash(copy *c, int flags, error *err)
{
    c->hash = EVP_MD_CTX_new();
    restart_hash(c);
    c->fd = open(c->path, flags | O_CLOEXEC, 0666);
    if (c->fd < 0)
        return disk_failure(c, "open", err);
    char block[1 << 17];
    ssize_t got;
    while ((got = read(c->fd, block, sizeof block)) > 0) {
        EVP_DigestUpdate(c->hash, block, got);
        c->n_bytes += got;
    }
    return got == 0 || disk_failure(c, "read", err);
}

static void close_copy(copy *c)
{
    if (c->fd >= 0)
        close(c->fd);
    EVP_MD_CTX_free(c->hash);
}

/* Ends the hash. */
static bool matches(copy *c)
{
    digest sum = {0};
    char hex[SHA256_HEX_SIZE];
    CHECK(EVP_DigestFinal_ex(c->hash, sum.bytes, NULL));
    digest_to_hex(&sum, hex);
    return c->n_bytes == c->file->size && strncmp(hex, c->file->digest, strlen(c->file->digest)) == 0;
}

static bool discard(copy *c, error *err)
{
    restart_hash(c);
    return ftruncate(c->fd, 0) == 0 || disk_failure(c, "empty", err);
}

static bool on_bytes(void *context, int status, const char *data, size_t length, error *err)
{
    copy *c = context;
    if (c->resuming && status != 206 && !discard(c, err))
        return false;
    c->resuming = false;
    if ((int64_t)length > c->file->size - c->n_bytes)
        return discard(c, err) &&
               FAIL(err, "the hub sent more than the %" PRId64 " bytes it listed", c->file->size);
    while (length) {
        ssize_t written = pwrite(c->fd, data, length, c->n_bytes);
        if (written < 0)
            return disk_failure(c, "write", err);
        EVP_DigestUpdate(c->hash, data, written);
        c->n_bytes += written;
        data += written;
        length -= written;
    }
    progress_update(&c->progress, c->n_bytes);
    return true;
}

static bool fetch_rest(remote *r, copy *c, error *err)
{
    int64_t furthest = c->n_bytes;
    for (int n_failures = 0; c->n_bytes < c->file->size;) {
        c->resuming = c->n_bytes > 0;
        fetch_result result = remote_fetch(r, c->file, c->n_bytes, on_bytes, c, err);
        if (result == FETCH_FAILED)
            return false;
        if (c->n_bytes == c->file->size)
            break;
        if (result == FETCH_DONE)
            error_set(err, "the hub sent only %" PRId64 " of %" PRId64 " bytes", c->n_bytes, c->file->size);
        n_failures = c->n_bytes > furthest ? 0 : n_failures + 1;
        furthest = c->n_bytes > furthest ? c->n_bytes : furthest;
        progress_clear(&c->progress);
        if (!remote_wait_to_retry(r, n_failures, err))
            return false;
    }
    return true;
}

/* A first mismatch may come from bytes that an earlier run left, so the whole file gets a second chance. */
static bool fetch_intact(remote *r, copy *c, error *err)
{
    for (int n_damaged = 0; n_damaged < MAX_DAMAGED_COPIES; n_damaged++) {
        if (!fetch_rest(r, c, err))
            return false;
        if (matches(c))
            return true;
        if (!discard(c, err))
            return false;
    }
    return FAIL(err, "what arrives does not match the hub's checksum %s", c->file->digest);
}

bool download_file(remote *r, const remote_file *file, const char *partial_path, const char *path, error *err)
{
    copy c = {.file = file, .path = partial_path};
    bool ok = open_and_hash(&c, O_RDWR | O_CREAT, err);
    if (ok) {
        c.progress = progress_begin(file->name, c.n_bytes, file->size);
        ok = fetch_intact(r, &c, err) &&
             ((fsync(c.fd) == 0 && rename(partial_path, path) == 0) || disk_failure(&c, "save", err));
    }
    if (ok)
        progress_finish(&c.progress);
    progress_clear(&c.progress);
    close_copy(&c);
    return ok;
}

bool download_is_intact(const remote_file *file, const char *path)
{
    copy c = {.file = file, .path = path};
    error ignored;
    bool intact = open_and_hash(&c, O_RDONLY, &ignored) && matches(&c);
    close_copy(&c);
    return intact;
}
