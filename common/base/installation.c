#include "base/installation.h"

#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/macros.h"

char *installation_path(const char *name)
{
    char program[PATH_MAX] = {0};
    const char *slash =
        readlink("/proc/self/exe", program, sizeof program - 1) > 0 ? strrchr(program, '/') : NULL;
    return slash ? xformat("%.*s/%s", (int)(slash - program), program, name) : xstrdup(name);
}

char *installation_cuda_module(void)
{
    static const char *const PLACES[] = {"../lib/baton-cuda.so", "../lib/baton/baton-cuda.so"};
    for (size_t i = 0; i < COUNT_OF(PLACES); i++) {
        char *path = installation_path(PLACES[i]);
        /* A relative path would load whatever lies near the working directory. */
        if (path[0] == '/' && file_exists(path))
            return path;
        free(path);
    }
    return NULL;
}
