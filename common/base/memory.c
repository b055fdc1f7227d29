#include "base/memory.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "base/error.h"
#include "base/file.h"
#include "base/macros.h"

/* The number after `label` in a kernel's text file, or `absent`. */
static size_t read_number(const char *path, const char *label, size_t absent)
{
    buf text = {0};
    error ignored;
    size_t value = absent;
    const char *at = file_read_text(path, 1 << 16, &text, &ignored) ? strstr(buf_text(&text), label) : NULL;
    if (at) {
        char *end;
        size_t parsed = strtoull(at + strlen(label), &end, 10);
        value = end == at + strlen(label) ? absent : parsed;
    }
    buf_free(&text);
    return value;
}

size_t memory_available(void)
{
    size_t machine = read_number("/proc/meminfo", "MemAvailable:", SIZE_MAX >> 10) << 10;
    size_t limit = read_number("/sys/fs/cgroup/memory.max", "", SIZE_MAX);
    /* File pages can be dropped, so only anonymous memory counts as taken. */
    size_t taken = read_number("/sys/fs/cgroup/memory.stat", "anon ", 0);
    return MIN(machine, limit - MIN(limit, taken));
}

bool memory_allow_locking(size_t bytes)
{
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_MEMLOCK, &limit) == 0);
    limit.rlim_cur = limit.rlim_max;
    CHECK(setrlimit(RLIMIT_MEMLOCK, &limit) == 0);
    if (limit.rlim_cur >= bytes)
        return true;
    /* CAP_IPC_LOCK overrides the limit, so ask the kernel. A mapping without access takes no memory. */
    void *trial = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
    return trial != MAP_FAILED && munmap(trial, bytes) == 0;
}
