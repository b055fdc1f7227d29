#include "deploy/baton/cli/host.h"

#include <fcntl.h>
#include <poll.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

#include "backend/backend.h"
#include "base/installation.h"

enum { GPU_COUNT_TIMEOUT_MS = 60000 };

int host_begin_gpu_count(void)
{
    int ends[2];
    char *module = installation_cuda_module();
    bool built_with_cuda = module != NULL;
    free(module);
    if (!built_with_cuda || pipe2(ends, O_CLOEXEC) != 0)
        return -1;
    if (fork() == 0) {
        int count = backend_count_gpus();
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
