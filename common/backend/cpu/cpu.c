#include "backend/backend.h"

backend *backend_open_cpu(const char *kernel_set, int n_threads, error *err)
{
    (void)n_threads;
    error_set(err, "this build has no CPU kernel set \"%s\"", kernel_set ? kernel_set : "plain");
    return NULL;
}
