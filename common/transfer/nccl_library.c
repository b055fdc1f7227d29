#include "transfer/nccl_library.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "base/net.h"
#include "base/random.h"

#define LIBRARY "libnccl.so.2"

bool nccl_library_load(nccl_library *library, const char *user, error *err)
{
    int (*get_version)(int *version);
    const struct {
        const char *name;
        void *slot;
    } symbols[] = {
        {"ncclGetVersion", &get_version},
        {"ncclGetUniqueId", &library->get_unique_id},
        {"ncclCommInitRankConfig", &library->init_rank},
        {"ncclCommGetAsyncError", &library->get_async_error},
        {"ncclCommAbort", &library->abort},
        {"ncclSend", &library->send},
        {"ncclRecv", &library->receive},
        {"ncclGroupStart", &library->group_start},
        {"ncclGroupEnd", &library->group_end},
        {"ncclGetErrorString", &library->error_string},
        {"ncclGetLastError", &library->last_error},
    };
    void *handle = dlopen(LIBRARY, RTLD_LAZY | RTLD_LOCAL);
    for (size_t i = 0; i < COUNT_OF(symbols); i++) {
        void *symbol = handle ? dlsym(handle, symbols[i].name) : NULL;
        if (!symbol)
            return FAIL(err, "%s needs a GPU and NCCL 2.17 or later: %s", user, dlerror());
        memcpy(symbols[i].slot, &symbol, sizeof symbol);
    }
    int version = 0;
    get_version(&version);
    snprintf(library->name, sizeof library->name, "nccl %d.%d.%d", version / 10000, version / 100 % 100,
             version % 100);
    return version >= NCCL_CONFIG_VERSION ||
           FAIL(err, "%s needs NCCL 2.17 or later, and " LIBRARY " is %s", user, library->name);
}

void nccl_set_defaults(const transfer_config *config)
{
    /* Its health service would join all workers in one network, and listen on a fixed port. */
    setenv("NCCL_RAS_ENABLE", "0", 0);
    net_address address;
    if (net_resolve_local(config->host, 0, &address, &(error){0}) && net_is_loopback(&address))
        setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    /* NCCL refuses two ranks on one GPU unless it takes them for two machines. Decode workers pretend too,
     * because a draining one sends to its peers. */
    if (config->shares_gpu) {
        char id[32];
        snprintf(id, sizeof id, "baton-%016" PRIx64, random_id());
        setenv("NCCL_HOSTID", id, 0);
    }
}
