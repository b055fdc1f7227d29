#include <errno.h>
#include <nanomsg/nn.h>
#include <nanomsg/pipeline.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/log.h"
#include "rpc/rpc.h"
#include "rpc/socket.h"

enum { FREE_PORT_TRIES = 8, NUMERIC_HOST_SIZE = 64 };

struct rpc_inbox {
    int socket;
    bool warned;
    char address[NUMERIC_HOST_SIZE + 16];
};

/* nanomsg binds only numeric addresses and cannot report a port that the kernel chose, so a socket of our
 * own tries the address first. */
static bool try_address(const struct addrinfo *wanted, rpc_inbox *inbox, error *err)
{
    struct sockaddr_storage bound;
    socklen_t length = sizeof bound;
    char host[NUMERIC_HOST_SIZE], port[8];
    int fd = socket(wanted->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1;
    if (fd < 0)
        return FAIL(err, "%s", strerror(errno));
    bool ok = setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
              bind(fd, wanted->ai_addr, wanted->ai_addrlen) == 0 &&
              getsockname(fd, (struct sockaddr *)&bound, &length) == 0 &&
              getnameinfo((struct sockaddr *)&bound, length, host, sizeof host, port, sizeof port,
                          NI_NUMERICHOST | NI_NUMERICSERV) == 0;
    if (ok)
        snprintf(inbox->address, sizeof inbox->address, wanted->ai_family == AF_INET6 ? "[%s]:%s" : "%s:%s",
                 host, port);
    else
        error_set(err, "%s", strerror(errno));
    close(fd);
    return ok;
}

static bool listen_on(const struct addrinfo *wanted, rpc_inbox *inbox, error *err)
{
    if (!try_address(wanted, inbox, err))
        return false;
    if (inbox->socket < 0 && (inbox->socket = rpc_socket_open(NN_PULL, inbox->address, err)) < 0)
        return false;
    char *url = xformat("tcp://%s", inbox->address);
    bool ok = nn_bind(inbox->socket, url) >= 0 || FAIL(err, "%s", nn_strerror(nn_errno()));
    free(url);
    return ok;
}

static bool bind_inbox(rpc_inbox *inbox, const char *host, int port, error *err)
{
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    int code = getaddrinfo(host, service, &hints, &found);
    if (code)
        return FAIL(err, "%s", gai_strerror(code));
    /* Links resolve names to IPv4, so a name that has both kinds of address listens on that one. */
    const struct addrinfo *chosen = found;
    while (chosen->ai_family != AF_INET && chosen->ai_next)
        chosen = chosen->ai_next;
    bool ok = false;
    for (int tries = port ? 1 : FREE_PORT_TRIES; tries && !ok; tries--)
        ok = listen_on(chosen, inbox, err);
    freeaddrinfo(found);
    return ok;
}

rpc_inbox *rpc_inbox_open(const char *host, int port, error *err)
{
    rpc_inbox *inbox = xcalloc(1, sizeof *inbox);
    inbox->socket = -1;
    if (bind_inbox(inbox, host, port, err))
        return inbox;
    error_prefix(err, "cannot listen for control messages on %s:%d", host, port);
    rpc_inbox_close(inbox);
    return NULL;
}

void rpc_inbox_close(rpc_inbox *inbox)
{
    if (inbox && inbox->socket >= 0)
        nn_close(inbox->socket);
    free(inbox);
}

const char *rpc_inbox_address(const rpc_inbox *inbox)
{
    return inbox->address;
}

int rpc_inbox_fd(const rpc_inbox *inbox)
{
    return rpc_socket_fd(inbox->socket, NN_RCVFD);
}

void *rpc_inbox_take(rpc_inbox *inbox, const ProtobufCMessageDescriptor *type)
{
    void *bytes;
    int length;
    while ((length = nn_recv(inbox->socket, &bytes, NN_MSG, NN_DONTWAIT)) >= 0) {
        ProtobufCMessage *message = protobuf_c_message_unpack(type, NULL, length, bytes);
        nn_freemsg(bytes);
        if (message)
            return message;
        if (!inbox->warned)
            log_warn("dropping control messages on %s that are not Baton's", inbox->address);
        inbox->warned = true;
    }
    return NULL;
}

void rpc_message_free(void *message)
{
    if (message)
        protobuf_c_message_free_unpacked(message, NULL);
}
