#include <nanomsg/nn.h>
#include <nanomsg/pipeline.h>
#include <string.h>
#include <sys/queue.h>

#include "base/alloc.h"
#include "rpc/rpc.h"
#include "rpc/seal.h"
#include "rpc/socket.h"

enum { MAX_BACKLOG_BYTES = 512 << 20 };

typedef struct packed {
    STAILQ_ENTRY(packed) next;
    size_t length;
    uint8_t bytes[];
} packed;

struct rpc_link {
    int socket;
    hmac *mac;
    STAILQ_HEAD(, packed) backlog;
    size_t backlog_bytes;
    uint64_t n_breaks_seen;
};

static bool read_address(const char *text, net_address *out, error *err)
{
    char host[NET_HOST_SIZE];
    int port;
    return net_split(text, host, &port, err) &&
           (net_parse(host, port, out) || FAIL(err, "expected a numeric address, not \"%s\"", text));
}

rpc_link *rpc_link_open(const char *address, const cluster_key *key, error *err)
{
    net_address peer;
    int socket = read_address(address, &peer, err) ? rpc_socket_open(NN_PUSH, &peer, err) : -1;
    if (socket < 0)
        return NULL;
    char *url = xformat("tcp://%s", address);
    int endpoint = nn_connect(socket, url);
    free(url);
    if (endpoint < 0) {
        error_set(err, "cannot dial %s: %s", address, nn_strerror(nn_errno()));
        nn_close(socket);
        return NULL;
    }
    rpc_link *link = xcalloc(1, sizeof *link);
    link->socket = socket;
    link->mac = seal_create(key);
    STAILQ_INIT(&link->backlog);
    return link;
}

static void drop_oldest(rpc_link *link)
{
    packed *oldest = STAILQ_FIRST(&link->backlog);
    STAILQ_REMOVE_HEAD(&link->backlog, next);
    link->backlog_bytes -= oldest->length;
    free(oldest);
}

static void drop_backlog(rpc_link *link)
{
    while (rpc_link_has_backlog(link))
        drop_oldest(link);
}

void rpc_link_close(rpc_link *link)
{
    if (!link)
        return;
    drop_backlog(link);
    nn_close(link->socket);
    hmac_free(link->mac);
    free(link);
}

/* Room at the end of the backlog, or NULL. The peer would silently drop a message over its limit. */
static packed *enqueue(rpc_link *link, size_t body_bytes)
{
    size_t length = seal_size(link->mac) + body_bytes;
    if (length > RPC_MAX_MESSAGE_BYTES || link->backlog_bytes + length > MAX_BACKLOG_BYTES)
        return NULL;
    packed *message = xmalloc(sizeof *message + length);
    message->length = length;
    link->backlog_bytes += length;
    STAILQ_INSERT_TAIL(&link->backlog, message, next);
    return message;
}

static bool seal_and_flush(rpc_link *link, const ProtobufCMessageDescriptor *type, packed *room)
{
    bool taken = room != NULL;
    if (taken)
        seal_write(link->mac, type->name, room->bytes, room->length);
    rpc_link_flush(link);
    return taken;
}

bool rpc_link_send(rpc_link *link, const ProtobufCMessage *message)
{
    packed *room = enqueue(link, protobuf_c_message_get_packed_size(message));
    if (room)
        protobuf_c_message_pack(message, room->bytes + seal_size(link->mac));
    return seal_and_flush(link, message->descriptor, room);
}

bool rpc_link_send_packed(rpc_link *link, const ProtobufCMessageDescriptor *type, const void *data,
                          size_t length)
{
    packed *room = enqueue(link, length);
    if (room)
        memcpy(room->bytes + seal_size(link->mac), data, length);
    return seal_and_flush(link, type, room);
}

bool rpc_link_has_backlog(const rpc_link *link)
{
    return !STAILQ_EMPTY(&link->backlog);
}

int rpc_link_fd(const rpc_link *link)
{
    return rpc_socket_fd(link->socket, NN_SNDFD);
}

void rpc_link_flush(rpc_link *link)
{
    const packed *oldest;
    while ((oldest = STAILQ_FIRST(&link->backlog)) &&
           nn_send(link->socket, oldest->bytes, oldest->length, NN_DONTWAIT) >= 0)
        drop_oldest(link);
}

bool rpc_link_connected(const rpc_link *link)
{
    return nn_get_statistic(link->socket, NN_STAT_CURRENT_CONNECTIONS) > 0;
}

bool rpc_link_broke(rpc_link *link)
{
    uint64_t n_breaks = nn_get_statistic(link->socket, NN_STAT_BROKEN_CONNECTIONS);
    if (n_breaks == link->n_breaks_seen)
        return false;
    link->n_breaks_seen = n_breaks;
    drop_backlog(link);
    return true;
}
