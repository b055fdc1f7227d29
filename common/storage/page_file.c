#include "storage/page_file.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/random.h"

_Static_assert(BYTE_ORDER == LITTLE_ENDIAN, "numbers are stored as they lie in memory");

typedef struct {
    _Alignas(PAGE_FILE_BLOCK) char magic[8];
    uint64_t version, page_bytes, checksum;
    digest share, key;
    char zeros[PAGE_FILE_BLOCK - 32 - 2 * sizeof(digest)];
} header;

size_t page_file_bytes(const page_file_kind *kind)
{
    return sizeof(header) + ROUND_UP(kind->page_bytes, PAGE_FILE_BLOCK);
}

static header header_of(const page_file_kind *kind, const digest *key, const uint64_t *words)
{
    uint64_t checksum = 0;
    for (size_t i = 0; i < kind->page_bytes / sizeof *words; i++)
        checksum += random_at(words[i], i);
    return (header){.magic = "BATONKV",
                    .version = PAGE_FILE_VERSION,
                    .page_bytes = kind->page_bytes,
                    .checksum = checksum,
                    .share = kind->share,
                    .key = *key};
}

/* Direct I/O spares a copy, and keeps pages out of the kernel's cache. A file system without it ignores the
 * request. Opening never waits, whatever has been put under the name. */
static int open_direct(const char *path, int flags)
{
    int fd = open(path, flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
    if (fd >= 0)
        fcntl(fd, F_SETFL, O_DIRECT | O_NONBLOCK);
    return fd;
}

bool page_file_write(const char *path, const page_file_kind *kind, const digest *key, const void *page,
                     error *err)
{
    header head = header_of(kind, key, page);
    size_t bytes = page_file_bytes(kind);
    struct iovec parts[] = {{&head, sizeof head}, {(void *)page, bytes - sizeof head}};
    int fd = open_direct(path, O_WRONLY | O_CREAT | O_EXCL);
    ssize_t n_written = fd < 0 ? -1 : writev(fd, parts, COUNT_OF(parts));
    int cause = n_written < 0 ? errno : (size_t)n_written < bytes ? ENOSPC : 0;
    if (fd >= 0 && close(fd) && !cause)
        cause = errno;
    if (cause)
        error_set(err, "cannot write %s: %s", path, strerror(cause));
    errno = cause;
    return !cause;
}

bool page_file_read(const char *path, const page_file_kind *kind, const digest *key, void *page)
{
    header head;
    size_t bytes = page_file_bytes(kind);
    struct iovec parts[] = {{&head, sizeof head}, {page, bytes - sizeof head}};
    int fd = open_direct(path, O_RDONLY);
    if (fd < 0)
        return false;
    /* Its folder was this user's at the start, but may have been deleted and made anew by another. */
    struct stat status;
    bool is_whole = fstat(fd, &status) == 0 && status.st_uid == geteuid() &&
                    readv(fd, parts, COUNT_OF(parts)) == (ssize_t)bytes;
    close(fd);
    if (!is_whole)
        return false;
    header wanted = header_of(kind, key, page);
    return memcmp(&head, &wanted, sizeof head) == 0;
}
