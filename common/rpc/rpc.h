/* Protobuf messages between processes. Only this module knows nanomsg. Each object belongs to one thread.
 * Messages arrive in order; those in flight die with their connection. An inbox takes only messages from
 * links that have the same cluster key, or none if it has none. */
#pragma once

#include "base/hmac.h"
#include "base/net.h"
#include "baton.pb-c.h"

enum {
    RPC_PROTOCOL = 2,
    RPC_MAX_MESSAGE_BYTES = 64 << 20,
    RPC_HEARTBEAT_MS = 1000,
    RPC_SILENCE_MS = 6000, /* a peer not heard from for this long is gone */
};

/* Receives from any number of peers. */
typedef struct rpc_inbox rpc_inbox;

/* Port 0 takes a free one. */
rpc_inbox *rpc_inbox_open(const char *host, int port, const cluster_key *key, error *err);
void rpc_inbox_close(rpc_inbox *inbox);

/* What it bound, which may be a wildcard. */
const net_address *rpc_inbox_address(const rpc_inbox *inbox);

/* Readable while messages wait. Poll it; never read it. */
int rpc_inbox_fd(const rpc_inbox *inbox);

/* The next message, for rpc_message_free; or NULL at once. Those that fail authentication or do not parse are
 * dropped, and after many of them it returns NULL although more wait. */
void *rpc_inbox_take(rpc_inbox *inbox, const ProtobufCMessageDescriptor *type);
void rpc_message_free(void *message);

/* Sends to one peer, connecting and reconnecting in the background. */
typedef struct rpc_link rpc_link;

/* `address` is HOST:PORT in numbers, so that no call waits for a name server. */
rpc_link *rpc_link_open(const char *address, const cluster_key *key, error *err);
void rpc_link_close(rpc_link *link);

/* Never blocks: what the socket does not take now waits in a backlog. False, with the message dropped, when
 * the backlog is full, which means that the peer has stopped reading. */
bool rpc_link_send(rpc_link *link, const ProtobufCMessage *message);
bool rpc_link_send_packed(rpc_link *link, const ProtobufCMessageDescriptor *type, const void *data,
                          size_t length);

/* While there is a backlog, wait for rpc_link_fd to be *readable*, then flush. */
bool rpc_link_has_backlog(const rpc_link *link);
int rpc_link_fd(const rpc_link *link);
void rpc_link_flush(rpc_link *link);

bool rpc_link_connected(const rpc_link *link);

/* True if a connection broke since the last call, so messages may have been lost; the backlog is then
 * dropped too. It is cheap: ask often to notice a killed peer at once. */
bool rpc_link_broke(rpc_link *link);
