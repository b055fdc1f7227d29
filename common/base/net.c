#include "base/net.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <unistd.h>

enum { MAX_PORT = 65535 };

static const char NAME_CHARACTERS[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_";

static bool is_v6(const net_address *a)
{
    return a->any.sa_family == AF_INET6;
}

static socklen_t length_of(const net_address *a)
{
    return is_v6(a) ? sizeof a->v6 : sizeof a->v4;
}

static bool read_port(const char *text, int *port)
{
    size_t n_digits = strspn(text, "0123456789");
    *port = n_digits <= 5 && !text[n_digits] ? (int)strtol(text, NULL, 10) : 0;
    return *port >= 1 && *port <= MAX_PORT;
}

static bool read_host(const char *text, size_t length, char host[NET_HOST_SIZE])
{
    if (!length || length >= NET_HOST_SIZE)
        return false;
    bool bracketed = text[0] == '[' && text[length - 1] == ']';
    snprintf(host, NET_HOST_SIZE, "%.*s", (int)length - 2 * bracketed, text + bracketed);
    struct in6_addr ignored;
    return bracketed ? inet_pton(AF_INET6, host, &ignored) == 1 : !host[strspn(host, NAME_CHARACTERS)];
}

bool net_split(const char *text, char host[NET_HOST_SIZE], int *port, error *err)
{
    const char *colon = strrchr(text, ':');
    return (colon && read_host(text, (size_t)(colon - text), host) && read_port(colon + 1, port)) ||
           FAIL(err, "expected HOST:PORT or [IPV6]:PORT, not \"%s\"", text);
}

char *net_join(const char *host, int port)
{
    return strchr(host, ':') ? xformat("[%s]:%d", host, port) : xformat("%s:%d", host, port);
}

bool net_parse(const char *host, int port, net_address *out)
{
    *out = (net_address){0};
    if (inet_pton(AF_INET, host, &out->v4.sin_addr) == 1)
        out->any.sa_family = AF_INET;
    else if (inet_pton(AF_INET6, host, &out->v6.sin6_addr) == 1)
        out->any.sa_family = AF_INET6;
    else
        return false;
    net_set_port(out, port);
    return true;
}

static void append_family(const struct addrinfo *found, int family, int port, net_address_vec *out)
{
    for (; found; found = found->ai_next) {
        if (found->ai_family != family)
            continue;
        net_address a = {0};
        memcpy(&a, found->ai_addr, found->ai_addrlen);
        net_set_port(&a, port);
        vec_push(out, a);
    }
}

bool net_resolve(const char *host, int port, int preferred, net_address_vec *out, error *err)
{
    struct addrinfo *found;
    int code = getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (code)
        return FAIL(err, "cannot resolve %s: %s", host,
                    code == EAI_SYSTEM ? strerror(errno) : gai_strerror(code));
    size_t n_before = out->count;
    append_family(found, preferred, port, out);
    if (out->count == n_before)
        append_family(found, preferred == AF_INET ? AF_INET6 : AF_INET, port, out);
    freeaddrinfo(found);
    return out->count > n_before || FAIL(err, "%s has no IP address", host);
}

bool net_resolve_local(const char *host, int port, net_address *out, error *err)
{
    net_address_vec found = {0};
    bool ok = net_resolve(host, port, AF_INET, &found, err);
    if (ok)
        *out = found.items[0];
    vec_free(&found);
    return ok;
}

static bool read_own_address(int fd, net_address *out)
{
    socklen_t length = sizeof *out;
    return getsockname(fd, &out->any, &length) == 0;
}

int net_bind(const char *host, int port, net_address *bound, error *err)
{
    if (!net_resolve_local(host, port, bound, err))
        return -1;
    int fd = socket(bound->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), on = 1;
    if (fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        bind(fd, &bound->any, length_of(bound)) == 0 && read_own_address(fd, bound))
        return fd;
    error_set(err, "cannot listen on %s port %d: %s", host, port, strerror(errno));
    if (fd >= 0)
        close(fd);
    return -1;
}

bool net_source_for(const net_address *peer, net_address *out, error *err)
{
    char text[NET_TEXT_SIZE];
    net_format_host(peer, text);
    *out = (net_address){0};
    int fd = socket(peer->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool ok = (fd >= 0 && connect(fd, &peer->any, length_of(peer)) == 0 && read_own_address(fd, out)) ||
              FAIL(err, "no route to %s: %s", text, strerror(errno));
    if (fd >= 0)
        close(fd);
    net_set_port(out, 0);
    return ok;
}

static bool has_address(const struct ifaddrs *interface, const net_address *a)
{
    const net_address *own = (const net_address *)interface->ifa_addr;
    if (net_is_loopback(a))
        return interface->ifa_flags & IFF_LOOPBACK;
    if (!own || interface->ifa_addr->sa_family != a->any.sa_family)
        return false;
    return is_v6(a) ? IN6_ARE_ADDR_EQUAL(&own->v6.sin6_addr, &a->v6.sin6_addr)
                    : own->v4.sin_addr.s_addr == a->v4.sin_addr.s_addr;
}

char *net_interface_of(const net_address *a)
{
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) != 0)
        return NULL;
    const struct ifaddrs *found = interfaces;
    while (found && !has_address(found, a))
        found = found->ifa_next;
    char *name = found ? xstrdup(found->ifa_name) : NULL;
    freeifaddrs(interfaces);
    return name;
}

int net_port(const net_address *a)
{
    return ntohs(is_v6(a) ? a->v6.sin6_port : a->v4.sin_port);
}

void net_set_port(net_address *a, int port)
{
    *(is_v6(a) ? &a->v6.sin6_port : &a->v4.sin_port) = htons((uint16_t)port);
}

bool net_is_loopback(const net_address *a)
{
    return is_v6(a) ? IN6_IS_ADDR_LOOPBACK(&a->v6.sin6_addr)
                    : ntohl(a->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

bool net_is_wildcard(const net_address *a)
{
    return is_v6(a) ? IN6_IS_ADDR_UNSPECIFIED(&a->v6.sin6_addr) : a->v4.sin_addr.s_addr == INADDR_ANY;
}

const char *net_format_host(const net_address *a, char text[NET_TEXT_SIZE])
{
    const void *host = is_v6(a) ? (const void *)&a->v6.sin6_addr : &a->v4.sin_addr;
    CHECK(inet_ntop(a->any.sa_family, host, text, NET_TEXT_SIZE));
    return text;
}

const char *net_format(const net_address *a, char text[NET_TEXT_SIZE])
{
    char *joined = net_join(net_format_host(a, text), net_port(a));
    snprintf(text, NET_TEXT_SIZE, "%s", joined);
    free(joined);
    return text;
}
