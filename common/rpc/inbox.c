#include <nanomsg/nn.h>
#include <nanomsg/pipeline.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "rpc/rpc.h"
#include "rpc/seal.h"
#include "rpc/socket.h"

enum {
    DROPS_PER_TAKE = 64, /* then the caller gets its thread back, however fast a stranger sends */
    WARNING_INTERVAL_MS = 30000,
};

/* Why a message was dropped, by what its seal was like. */
static const char *const CAUSES[] = {
    [SEAL_GOOD] = "they are not Baton's",
    [SEAL_MISSING] = "their sender has no cluster token",
    [SEAL_WRONG] = "their sender has a different cluster token",
    [SEAL_UNEXPECTED] = "their sender has a cluster token, and this process has none",
};

struct rpc_inbox {
    int socket;
    net_address address;
    hmac *mac;
    int64_t next_warning_ms[sizeof CAUSES / sizeof *CAUSES];
};

static bool listen_on(rpc_inbox *inbox, error *err)
{
    char address[NET_TEXT_SIZE];
    if ((inbox->socket = rpc_socket_open(NN_PULL, &inbox->address, err)) < 0)
        return false;
    char *url = xformat("tcp://%s", net_format(&inbox->address, address));
    bool ok = nn_bind(inbox->socket, url) >= 0 ||
              FAIL(err, "cannot listen on %s: %s", address, nn_strerror(nn_errno()));
    free(url);
    return ok;
}

rpc_inbox *rpc_inbox_open(const char *host, int port, const cluster_key *key, error *err)
{
    rpc_inbox *inbox = xcalloc(1, sizeof *inbox);
    inbox->socket = -1;
    inbox->mac = seal_create(key);
    /* nanomsg binds only numeric addresses, and cannot report a port that the kernel chose. */
    int reservation = net_bind(host, port, &inbox->address, err);
    bool ok = reservation >= 0 && listen_on(inbox, err);
    if (reservation >= 0)
        close(reservation);
    if (ok)
        return inbox;
    error_prefix(err, "--control-host and --control-port");
    rpc_inbox_close(inbox);
    return NULL;
}

void rpc_inbox_close(rpc_inbox *inbox)
{
    if (!inbox)
        return;
    if (inbox->socket >= 0)
        nn_close(inbox->socket);
    hmac_free(inbox->mac);
    free(inbox);
}

const net_address *rpc_inbox_address(const rpc_inbox *inbox)
{
    return &inbox->address;
}

int rpc_inbox_fd(const rpc_inbox *inbox)
{
    return rpc_socket_fd(inbox->socket, NN_RCVFD);
}

static void warn_of_drop(rpc_inbox *inbox, seal_verdict verdict)
{
    int64_t now_ms = clock_ms();
    if (now_ms < inbox->next_warning_ms[verdict])
        return;
    inbox->next_warning_ms[verdict] = now_ms + WARNING_INTERVAL_MS;
    char address[NET_TEXT_SIZE];
    log_warn("dropping control messages on %s: %s", net_format(&inbox->address, address), CAUSES[verdict]);
}

static ProtobufCMessage *unpack(rpc_inbox *inbox, const ProtobufCMessageDescriptor *type,
                                const uint8_t *bytes, size_t length)
{
    seal_verdict verdict = seal_check(inbox->mac, type->name, bytes, length);
    size_t start = seal_size(inbox->mac);
    ProtobufCMessage *message =
        verdict == SEAL_GOOD ? protobuf_c_message_unpack(type, NULL, length - start, bytes + start) : NULL;
    if (!message)
        warn_of_drop(inbox, verdict);
    return message;
}

void *rpc_inbox_take(rpc_inbox *inbox, const ProtobufCMessageDescriptor *type)
{
    ProtobufCMessage *message = NULL;
    for (int i = 0; i < DROPS_PER_TAKE && !message; i++) {
        void *bytes;
        int length = nn_recv(inbox->socket, &bytes, NN_MSG, NN_DONTWAIT);
        if (length < 0)
            break;
        message = unpack(inbox, type, bytes, (size_t)length);
        nn_freemsg(bytes);
    }
    return message;
}

void rpc_message_free(void *message)
{
    if (message)
        protobuf_c_message_free_unpacked(message, NULL);
}
