/* An HTTP server on libevent that notices clients who leave, and bounds what each may pile up. Loop thread
 * only. */
#pragma once

#include <event2/event.h>

#include "base/buf.h"
#include "base/error.h"

enum {
    HTTP_MAX_BODY_BYTES =
        32 << 20, /* the handler sees bodies of up to twice this, to refuse in its own words */
    HTTP_MAX_UNSENT_BYTES = 8 << 20 /* a stream's reader who falls further behind is dropped */
};

typedef struct http_server http_server;

/* One request and its reply. The handler holds it until it calls http_reply or http_stream_end, or until
 * it is told that the client has left. */
typedef struct http_exchange http_exchange;

typedef void http_handler(void *context, http_exchange *x);

http_server *http_server_open(struct event_base *base, const char *host, int port, http_handler *handler,
                              void *context, error *err);
void http_server_close(http_server *server);

int http_server_port(const http_server *server);

/* From now on each connection ends with its reply. */
void http_server_stop_keep_alive(http_server *server);

/* True when every reply has been written out. */
bool http_server_is_idle(const http_server *server);

/* "GET", "HEAD", "POST" or "" for any other. */
const char *http_method(const http_exchange *x);
const char *http_path(const http_exchange *x);
const char *http_header(const http_exchange *x, const char *name);
size_t http_body_length(const http_exchange *x);
void http_take_body(http_exchange *x, buf *out);

/* For a handler that answers later. `left` is called from the loop, never from inside these functions. */
void http_on_leave(http_exchange *x, void (*left)(void *context), void *context);

void http_add_header(http_exchange *x, const char *name, const char *value);

/* Sends a JSON body. */
void http_reply(http_exchange *x, int status, const buf *body);

/* Sends server-sent events. The first call sends the headers too, with status 200. */
void http_stream_write(http_exchange *x, const buf *events);
bool http_stream_started(const http_exchange *x);
void http_stream_end(http_exchange *x);
