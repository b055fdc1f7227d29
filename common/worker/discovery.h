/* Turns --router into numeric addresses, and works out where each of those routers can dial this worker.
 * Names are looked up on a thread of its own, again and again; with only numbers, it ends once all is known.
 */
#pragma once

#include "base/net.h"

typedef struct discovery discovery;

/* Both are HOST:PORT. Compared as bytes. */
typedef struct {
    char router[NET_TEXT_SIZE], own[NET_TEXT_SIZE];
} route;

typedef VEC(route) route_vec;

/* `routers` is HOST:PORT[,...], `inbox` is where this worker listens, and `advertise_host` may be NULL. Only
 * their form can be an error: a name that does not resolve is logged, and tried again. */
discovery *discovery_open(const char *routers, const net_address *inbox, const char *advertise_host,
                          error *err);
void discovery_close(discovery *d);

/* The local address whose network should carry KV; a wildcard if nothing singles one out. It may wait for the
 * first look-up. */
net_address discovery_kv_address(discovery *d);

/* Readable while discovery_take has news. Poll it; never read it. */
int discovery_fd(const discovery *d);

/* If the routes have changed, replaces `routes` by all of them, without repeats. One thread at a time. */
bool discovery_take(discovery *d, route_vec *routes);

bool routes_hold(const route_vec *routes, const route *wanted);
