/* What the server's own files share. A connection has one exchange at a time, so the two are one object. */
#pragma once

#include <sys/queue.h>

#include "base/quota.h"
#include "router/http/framing.h"
#include "router/http/server.h"
#include "router/http/tls.h"

typedef TAILQ_HEAD(, http_exchange) connection_list;

struct http_server {
    struct event_base *base;
    http_settings settings;
    http_handlers handlers;
    tls_identity *tls; /* may be NULL */
    struct evconnlistener *listener;
    struct event *accept_timer;
    int port;
    bool keep_alive;

    connection_list admitted; /* from http_read_body to the end of the reply */
    connection_list others;   /* the one that has waited longest is first */
    quota admissions, memory; /* against `max_connections` and `max_buffered_bytes` */
    size_t n_connections, n_answering;

    struct {
        connection_list behind; /* those that have one, in the order in which they fell behind */
        size_t bytes;
        struct event *shedding;
        uint64_t n_sheddings, n_dropped;
        int64_t next_warning_ms;
    } backlog;
};

typedef enum {
    READING_HEAD,
    READING_BODY,
    ANSWERING, /* the handler holds the exchange */
    FLUSHING,  /* the whole reply is in the output */
    LINGERING, /* discards input, since closing on unread input could destroy the reply */
} connection_phase;

/* Zeroed between requests. */
typedef struct {
    http_head head;
    body_frame frame;
    buf body;
    char id[HTTP_MAX_ID_LENGTH + 1];
    uint64_t owner;
    size_t body_bytes;     /* that have come, whoever has them now */
    size_t buffered_bytes; /* those, and what the handler holds */
    int64_t body_started_ms;
    size_t admitted; /* 0 or 1 */
    bool fully_read;

    buf reply_headers;
    void (*left)(void *context), (*caught_up)(void *context);
    void *context;
    bool streaming, closing, aborted;
} request_state;

struct http_exchange {
    TAILQ_ENTRY(http_exchange) entry;
    http_server *server;
    struct bufferevent *socket;
    struct event *deadline;
    connection_phase phase;
    bool input_ended;
    request_state request;

    TAILQ_ENTRY(http_exchange) behind_entry;
    size_t backlog_bytes;
    uint64_t behind_since; /* a count of sheddings */
};

/* Takes over `fd`. */
void connection_open(http_server *server, int fd);

/* Tells a handler that holds it, so not for use under a handler's call. */
void connection_close(http_exchange *x);

/* The last byte of the reply is in the output. */
void connection_flush(http_exchange *x);

void backlog_init(http_server *server);

/* From the first to the second, what waits in the connection's buffers counts against the server's limit. */
void backlog_watch(http_exchange *x);
void backlog_forget(http_exchange *x);

/* Counts a client that is dropped for falling behind, and now and then says so. */
void backlog_note_drop(http_server *server, const char *why);
