#include "transfer/ucx_interface.h"

#include <dlfcn.h>
#include <net/if.h>
#include <stdio.h>
#include <ucs/sys/sock.h>
#include <unistd.h>

#define UCX_OWN(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

int ucs_netlink_is_best_route(int index, const struct sockaddr *peer); /* Its header is not installed. */

static _Thread_local struct {
    char name[IF_NAMESIZE]; /* empty if there is none */
    net_address address;
    int routed_index; /* the interface's, unless it carries RDMA, whose packets the kernel does not route */
} chosen;

const char *ucx_interface_choose(const net_address *address)
{
    memset(&chosen, 0, sizeof chosen);
    char *label = address ? net_interface_of(address) : NULL;
    if (!label)
        return NULL;
    snprintf(chosen.name, sizeof chosen.name, "%.*s", (int)strcspn(label, ":"), label);
    free(label);
    chosen.address = *address;
    char *rdma = xformat("/sys/class/net/%s/device/infiniband", chosen.name);
    chosen.routed_index = access(rdma, F_OK) == 0 ? 0 : (int)if_nametoindex(chosen.name);
    free(rdma);
    return chosen.name;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
int ucs_netif_is_active(const char *name, sa_family_t family)
{
    return ucs_netif_get_addr(name, family, NULL, NULL) == UCS_OK;
}

/* With AF_UNSPEC it is RDMA that asks, for the netmask. TCP has no use for that. */
ucs_status_t ucs_netif_get_addr(const char *name, sa_family_t family, struct sockaddr *address,
                                struct sockaddr *netmask)
{
    if (!name || family == AF_UNSPEC || strcmp(name, chosen.name) != 0)
        return UCX_OWN(ucs_netif_get_addr)(name, family, address, netmask);
    if (family != chosen.address.any.sa_family)
        return UCS_ERR_NO_DEVICE;
    if (address)
        memcpy(address, &chosen.address,
               family == AF_INET ? sizeof chosen.address.v4 : sizeof chosen.address.v6);
    return UCS_OK;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

int ucs_netlink_is_best_route(int index, const struct sockaddr *peer)
{
    return index == chosen.routed_index || UCX_OWN(ucs_netlink_is_best_route)(index, peer);
}
