#include "backend/cuda/vision/cudnn_library.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "base/macros.h"

#define LIBRARY "libcudnn.so.9"
#define NEEDS "--vision-attention cudnn needs cuDNN 9.15 or later"

enum { MIN_VERSION = 91500 }; /* the first whose attention operation takes packed sequences */

bool cudnn_library_load(cudnn_library *library, error *err)
{
    size_t (*get_version)(void);
    const struct {
        const char *name;
        void *slot;
    } symbols[] = {
        {"cudnnGetVersion", &get_version},
        {"cudnnCreate", &library->create},
        {"cudnnDestroy", &library->destroy},
        {"cudnnSetStream", &library->set_stream},
        {"cudnnBackendCreateDescriptor", &library->create_descriptor},
        {"cudnnBackendDestroyDescriptor", &library->destroy_descriptor},
        {"cudnnBackendSetAttribute", &library->set},
        {"cudnnBackendGetAttribute", &library->get},
        {"cudnnBackendFinalize", &library->finalize},
        {"cudnnBackendExecute", &library->execute},
        {"cudnnGetErrorString", &library->error_string},
        {"cudnnGetLastErrorString", &library->last_error},
    };
    void *handle = dlopen(LIBRARY, RTLD_LAZY | RTLD_LOCAL);
    for (size_t i = 0; i < COUNT_OF(symbols); i++) {
        void *symbol = handle ? dlsym(handle, symbols[i].name) : NULL;
        if (!symbol)
            return FAIL(err, NEEDS ": %s", dlerror());
        memcpy(symbols[i].slot, &symbol, sizeof symbol);
    }
    unsigned version = (unsigned)get_version();
    snprintf(library->name, sizeof library->name, "cudnn %u.%u.%u", version / 10000, version / 100 % 100,
             version % 100);
    return version >= MIN_VERSION || FAIL(err, NEEDS ", and " LIBRARY " is %s", library->name);
}

bool cudnn_ok(const cudnn_library *library, int status, const char *doing, error *err)
{
    if (status == 0)
        return true;
    char detail[160] = "";
    library->last_error(detail, sizeof detail);
    return FAIL(err, "cuDNN could not %s: %s %s", doing, library->error_string(status), detail);
}

cudnn_descriptor *cudnn_describe(const cudnn_library *library, cudnn_descriptor_kind kind,
                                 const cudnn_attribute *attributes, size_t n_attributes, error *err)
{
    cudnn_descriptor *descriptor = NULL;
    int status = library->create_descriptor(kind, &descriptor);
    for (const cudnn_attribute *a = attributes; status == 0 && a < attributes + n_attributes; a++)
        if (a->count > 0)
            status = library->set(descriptor, a->name, a->type, a->count, a->values);
    if (cudnn_ok(library, status ? status : library->finalize(descriptor), "set up attention", err))
        return descriptor;
    if (descriptor)
        library->destroy_descriptor(descriptor);
    return NULL;
}
