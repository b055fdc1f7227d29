#include "rpc/socket.h"

#include <nanomsg/nn.h>
#include <nanomsg/tcp.h>

#include "rpc/rpc.h"

enum { RECONNECT_MS = 10, RECONNECT_MAX_MS = 200 };

static void set_option(int socket, int level, int option, int value)
{
    CHECK(nn_setsockopt(socket, level, option, &value, sizeof value) == 0);
}

int rpc_socket_open(int protocol, const net_address *address, error *err)
{
    int socket = nn_socket(AF_SP, protocol);
    if (socket < 0) {
        error_set(err, "cannot open a control socket: %s", nn_strerror(nn_errno()));
        return -1;
    }
    set_option(socket, NN_SOL_SOCKET, NN_RCVMAXSIZE, RPC_MAX_MESSAGE_BYTES);
    set_option(socket, NN_SOL_SOCKET, NN_RECONNECT_IVL, RECONNECT_MS);
    set_option(socket, NN_SOL_SOCKET, NN_RECONNECT_IVL_MAX, RECONNECT_MAX_MS);
    set_option(socket, NN_SOL_SOCKET, NN_IPV4ONLY, address->any.sa_family == AF_INET);
    set_option(socket, NN_TCP, NN_TCP_NODELAY, 1);
    return socket;
}

int rpc_socket_fd(int socket, int option)
{
    int fd;
    size_t size = sizeof fd;
    CHECK(nn_getsockopt(socket, NN_SOL_SOCKET, option, &fd, &size) == 0);
    return fd;
}
