#include "backend/backend.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "base/installation.h"
#include "base/log.h"
#include "base/macros.h"

#define CUDA_DRIVER "libcuda.so.1"

enum { MAX_GPU_INDEX = 1023 };

typedef backend *cuda_open_fn(int index, error *err);

/* Asked before the module is loaded, because that brings in cuBLAS, which is slow to load. */
static bool has_cuda_driver(void)
{
    return dlopen(CUDA_DRIVER, RTLD_LAZY | RTLD_LOCAL) != NULL;
}

backend *backend_open_cuda(int index, error *err)
{
    if (!has_cuda_driver()) {
        error_set(err, "this machine has no NVIDIA driver (" CUDA_DRIVER " cannot be loaded)");
        return NULL;
    }
    char *path = installation_cuda_module();
    if (!path) {
        error_set(err,
                  "this build has no CUDA backend (no baton-cuda.so in ../lib, from the program's folder)");
        return NULL;
    }
    /* Never unloaded: the CUDA runtime keeps threads and exit handlers inside it. */
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    free(path);
    cuda_open_fn *open_cuda = module ? (cuda_open_fn *)dlsym(module, "baton_cuda_open") : NULL;
    if (!open_cuda) {
        error_set(err, "cannot load the CUDA backend: %s", dlerror());
        return NULL;
    }
    return open_cuda(index, err);
}

static backend *open_best(int n_threads, error *err)
{
    if (has_cuda_driver()) {
        error why;
        backend *gpu = backend_open_cuda(0, &why);
        if (gpu)
            return gpu;
        log_warn("using the CPU, although an NVIDIA driver is installed: %s", why.message);
    }
    return backend_open_cpu(NULL, n_threads, err);
}

int backend_count_gpus(void)
{
    char *module = installation_cuda_module();
    void *driver = module ? dlopen(CUDA_DRIVER, RTLD_LAZY | RTLD_LOCAL) : NULL;
    free(module);
    if (!driver)
        return 0;
    int (*init)(unsigned) = (int (*)(unsigned))dlsym(driver, "cuInit");
    int (*get_count)(int *) = (int (*)(int *))dlsym(driver, "cuDeviceGetCount");
    int count = 0;
    return init && get_count && init(0) == 0 && get_count(&count) == 0 ? count : 0;
}

int backend_gpu_index(const char *device)
{
    if (strcmp(device, "cuda") == 0)
        return 0;
    if (strncmp(device, "cuda:", 5) != 0 || device[5] < '0' || device[5] > '9')
        return -1;
    char *end;
    long index = strtol(device + 5, &end, 10);
    return *end || index > MAX_GPU_INDEX ? -1 : (int)index;
}

backend *backend_open(const char *device, int n_threads, error *err)
{
    if (strcmp(device, "auto") == 0)
        return open_best(n_threads, err);
    if (strcmp(device, "cpu") == 0)
        return backend_open_cpu(NULL, n_threads, err);
    int index = backend_gpu_index(device);
    if (index >= 0)
        return backend_open_cuda(index, err);
    error_set(err, "unknown device \"%s\": use auto, cpu, cuda or cuda:N", device);
    return NULL;
}
