/* IPv4 and IPv6 addresses: reading, resolving and binding them. Any thread. */
#pragma once

#include <netinet/in.h>

#include "base/error.h"
#include "base/vec.h"

enum { NET_HOST_SIZE = 256, NET_TEXT_SIZE = INET6_ADDRSTRLEN + sizeof "[]:65535" };

/* A host and a port. A zeroed one is no address. */
typedef union {
    struct sockaddr_in6 v6; /* the largest first, so that {0} clears it all */
    struct sockaddr_in v4;
    struct sockaddr any;
} net_address;

typedef VEC(net_address) net_address_vec;

/* Reads HOST:PORT or [IPV6]:PORT. The host may be a name. */
bool net_split(const char *text, char host[NET_HOST_SIZE], int *port, error *err);

/* The reverse, for the caller to free. */
char *net_join(const char *host, int port);

/* False for a name. It never blocks. */
bool net_parse(const char *host, int port, net_address *out);

/* Appends a host's addresses: those of the `preferred` family if it has any, else the others. A name can
 * block for as long as the resolver takes. */
bool net_resolve(const char *host, int port, int preferred, net_address_vec *out, error *err);

/* The one address that listening on `host` means. A name with both kinds is served on IPv4. */
bool net_resolve_local(const char *host, int port, net_address *out, error *err);

/* A non-blocking TCP socket that is bound but not listening, or -1. Port 0 is replaced by a free one. While
 * it is open, the kernel gives the port to nobody by chance, yet another socket can listen on it. */
int net_bind(const char *host, int port, net_address *bound, error *err);

/* The address of this machine that packets to `peer` would come from. Nothing is sent. */
bool net_source_for(const net_address *peer, net_address *out, error *err);

/* The name of the interface that has this address, for the caller to free; or NULL. */
char *net_interface_of(const net_address *a);

int net_port(const net_address *a);
void net_set_port(net_address *a, int port);
bool net_is_loopback(const net_address *a);
bool net_is_wildcard(const net_address *a);

/* Both return `text`. */
const char *net_format(const net_address *a, char text[NET_TEXT_SIZE]); /* as net_split reads it */
const char *net_format_host(const net_address *a, char text[NET_TEXT_SIZE]);
