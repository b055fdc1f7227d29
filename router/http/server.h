/* An HTTP/1.1 server on libevent's buffered sockets. It shows a request's headers before it reads the body,
 * notices clients who leave, and bounds what each may pile up. Loop thread only. */
#pragma once

#include <event2/event.h>

#include "base/buf.h"
#include "base/error.h"

enum {
    HTTP_AMPLE_OUTPUT_BYTES = 128 << 10, /* that wait for a client; then the handler holds the rest back */
    HTTP_SMALL_BODY_BYTES = 64 << 10,    /* never refused for the sake of `max_buffered_bytes` */
    HTTP_MIN_BYTES_PER_S = 16 << 10, /* of a body, or of a finished reply, once `patience_ms` is used up */
    HTTP_MAX_ID_LENGTH = 128,
    HTTP_SPARE_CONNECTIONS = 256, /* beyond `max_connections`, for probes and refusals */
};

typedef struct http_server http_server;

/* One request and its reply. The handler holds it until it calls http_reply or http_stream_end, or until
 * it is told that the client has left. */
typedef struct http_exchange http_exchange;

typedef struct {
    /* The headers have come. Before returning, it replies or calls http_read_body. */
    void (*on_head)(void *context, http_exchange *x);

    void (*on_body)(void *context, http_exchange *x);

    /* The request is malformed or over a limit, maybe before `on_head`. Before returning, it replies.
     * `code` is a constant. */
    void (*on_refusal)(void *context, http_exchange *x, int status, const char *code, const char *message);

    void *context;
} http_handlers;

typedef struct {
    const char *host;
    int port;
    const char *tls_cert, *tls_key; /* paths; both NULL for plain HTTP */
    size_t max_connections;         /* that have a request with a body; idle ones make way */
    size_t max_body_bytes;
    size_t max_buffered_bytes; /* the bodies of all open requests, and what handlers hold for them */
    size_t max_unread_bytes;   /* of all connections, besides those of the one that has been behind longest */
    int idle_ms;               /* between requests, and without a byte of a reply being taken */
    int patience_ms;           /* for a head, and the head start of a body or reply on the least rate */
} http_settings;

http_server *http_server_open(struct event_base *base, const http_settings *settings,
                              const http_handlers *handlers, error *err);
void http_server_close(http_server *server);

/* Reads the certificate and its key again, for new connections. After a failure the old ones stay. */
bool http_server_reload_tls(http_server *server, error *err);

int http_server_port(const http_server *server);

/* From now on each connection ends with its reply. */
void http_server_stop_keep_alive(http_server *server);

typedef struct {
    size_t n_connections;
    size_t body_bytes, unread_bytes; /* against `max_buffered_bytes` and `max_unread_bytes` */
    uint64_t n_dropped;              /* clients that fell too far behind */
} http_load;

http_load http_server_load(const http_server *server);

/* True when every reply has been written out. */
bool http_server_is_idle(const http_server *server);

/* Both are empty if the request is too malformed to tell. */
const char *http_method(const http_exchange *x);
const char *http_path(const http_exchange *x);

const char *http_header(const http_exchange *x, const char *name);

/* Whether a refusal should not wait for the body: that is large, or the client sends it only when told to.
 * Otherwise reading it is cheaper than the new connection that an early refusal costs. */
bool http_body_is_worth_sparing(const http_exchange *x);

/* The handler's name for the request; empty until it gives one. */
void http_set_id(http_exchange *x, const char *id);
const char *http_id(const http_exchange *x);

/* Gives the exchange back to the server. `on_body` or `on_refusal` follows, unless the client
 * leaves first. The connection and its memory count for `owner`, as in base/quota.h. */
void http_read_body(http_exchange *x, uint64_t owner);

/* The caller frees it. */
buf http_take_body(http_exchange *x);

/* Counts so many bytes, in place of the last such number, beside the body. False if that is more than
 * its owner may have of `max_buffered_bytes`. */
bool http_hold(http_exchange *x, size_t n_bytes);

/* For a handler that answers later. `left` is called from the loop, never from inside these functions. */
void http_on_leave(http_exchange *x, void (*left)(void *context), void *context);

/* `value` holds no line break. */
void http_add_header(http_exchange *x, const char *name, const char *value);
bool http_has_added_headers(const http_exchange *x);

/* Sends a JSON body, or one of the given type. Status 204 sends neither. */
void http_reply(http_exchange *x, int status, const buf *body);
void http_reply_as(http_exchange *x, int status, const char *content_type, const buf *body);

/* Sends server-sent events. The first call sends the headers too, with status 200. */
void http_stream_write(http_exchange *x, const buf *events);
/* The same for a JSON body whose length is not known yet. */
void http_stream_json(http_exchange *x, const buf *part);
bool http_stream_started(const http_exchange *x);
void http_stream_end(http_exchange *x);

/* Gives the exchange back with its stream unfinished, which the client can tell. */
void http_stream_abort(http_exchange *x);

/* A handler writes to a stream only while this is false (backpressure), which bounds the output. */
bool http_is_behind(const http_exchange *x);

/* Calls `caught_up` once, from the loop and with the context of http_on_leave, when all output has gone out.
 * A client that takes too long over that is dropped. */
void http_await_reader(http_exchange *x, void (*caught_up)(void *context));
