#include "deploy/cli/host.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"

enum { GPU_COUNT_TIMEOUT_MS = 60000 };

char *host_path_beside_program(const char *name)
{
    char program[PATH_MAX] = {0};
    const char *slash =
        readlink("/proc/self/exe", program, sizeof program - 1) > 0 ? strrchr(program, '/') : NULL;
    return slash ? xformat("%.*s/%s", (int)(slash - program), program, name) : xstrdup(name);
}

static bool is_beside_program(const char *name)
{
    char *path = host_path_beside_program(name);
    bool found = file_exists(path);
    free(path);
    return found;
}

static int ask_driver(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
    if (!driver)
        return 0;
    int (*init)(unsigned) = (int (*)(unsigned))dlsym(driver, "cuInit");
    int (*get_count)(int *) = (int (*)(int *))dlsym(driver, "cuDeviceGetCount");
    int count = 0;
    return init && get_count && init(0) == 0 && get_count(&count) == 0 ? count : 0;
}

int host_begin_gpu_count(void)
{
    int ends[2];
    bool built_with_cuda =
        is_beside_program("../lib/baton-cuda.so") || is_beside_program("../lib/baton/baton-cuda.so");
    if (!built_with_cuda || pipe2(ends, O_CLOEXEC) != 0)
        return -1;
    if (fork() == 0) {
        int count = ask_driver();
        _exit(write(ends[1], &count, sizeof count) != sizeof count);
    }
    close(ends[1]);
    return ends[0];
}

int host_finish_gpu_count(int fd)
{
    if (fd < 0)
        return 0;
    struct pollfd answer = {.fd = fd, .events = POLLIN};
    int count = 0;
    if (poll(&answer, 1, GPU_COUNT_TIMEOUT_MS) != 1 || read(fd, &count, sizeof count) != sizeof count)
        count = 0;
    close(fd);
    return count;
}
