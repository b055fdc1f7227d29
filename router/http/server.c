#include "router/http/server.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/http.h>
#include <event2/http_struct.h>
#include <event2/listener.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>

#include "base/alloc.h"
#include "base/log.h"

enum {
    MAX_HEADER_BYTES = 64 << 10,
    MAX_READ_BODY_BYTES = 2 * HTTP_MAX_BODY_BYTES,
    MAX_PIPELINED_BYTES = 1 << 20, /* input that arrives during a reply */
    MAX_WRITE_BYTES = 1 << 20,
    LISTEN_BACKLOG = 4096,
};

/* Longer than the 60 s of common load balancers, which should be the ones to close. */
static const struct timeval IDLE_TIMEOUT = {.tv_sec = 75};
static const struct timeval ACCEPT_PAUSE = {.tv_usec = 500000};

struct http_server {
    struct evhttp *http;
    struct evbuffer *scratch;
    http_handler *handler;
    void *context;
    int port;
    size_t n_exchanges;
    bool keep_alive;
};

struct http_exchange {
    http_server *server;
    struct evhttp_request *request;
    struct evhttp_connection *connection;
    struct bufferevent *socket;
    void (*left)(void *context);
    void *context;
    bool streaming, dropped;
};

/* Closes the connection from a later event, as if the client had left. */
static void drop(struct bufferevent *socket)
{
    bufferevent_trigger_event(socket, BEV_EVENT_ERROR, BEV_TRIG_DEFER_CALLBACKS);
}

/* evhttp bounds neither input during a reply nor a chunked body's size line. A read watermark would, but
 * it hides disconnects. */
static void limit_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *socket)
{
    size_t length = evbuffer_get_length(input);
    if (!change->n_added || length <= MAX_PIPELINED_BYTES)
        return;
    bufferevent_data_cb parser;
    bufferevent_getcb(socket, &parser, NULL, NULL, NULL);
    if (!parser || length > MAX_READ_BODY_BYTES + MAX_PIPELINED_BYTES)
        drop(socket);
}

static struct bufferevent *new_socket(struct event_base *base, void *unused)
{
    (void)unused;
    struct bufferevent *socket = bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE);
    CHECK(socket && evbuffer_add_cb(bufferevent_get_input(socket), limit_input, socket));
    bufferevent_set_max_single_write(socket, MAX_WRITE_BYTES);
    return socket;
}

static void exchange_free(http_exchange *x)
{
    x->server->n_exchanges--;
    free(x);
}

static void on_written(struct evhttp_request *request, void *exchange)
{
    (void)request;
    http_exchange *x = exchange;
    evhttp_connection_set_closecb(x->connection, NULL, NULL);
    bufferevent_set_timeouts(x->socket, &IDLE_TIMEOUT, &IDLE_TIMEOUT);
    exchange_free(x);
}

static void on_closed(struct evhttp_connection *connection, void *exchange)
{
    (void)connection;
    http_exchange *x = exchange;
    if (x->left)
        x->left(x->context);
    /* evhttp detaches an unanswered request and leaves it to us. */
    if (!evhttp_request_get_connection(x->request))
        evhttp_request_free(x->request);
    exchange_free(x);
}

/* evhttp stops reading until a reply starts, so it would not see the client leave. Its parser must not run
 * meanwhile: it ends the process when given a byte in this state. */
static void watch_for_leaving(struct bufferevent *socket)
{
    bufferevent_data_cb on_write;
    bufferevent_event_cb on_event;
    void *argument;
    bufferevent_getcb(socket, NULL, &on_write, &on_event, &argument);
    bufferevent_setcb(socket, NULL, on_write, on_event, argument);
    bufferevent_enable(socket, EV_READ);
    /* Only the timeout of an enabled event is cleared for good. */
    bufferevent_set_timeouts(socket, NULL, &IDLE_TIMEOUT);
}

static void on_request(struct evhttp_request *request, void *context)
{
    http_server *server = context;
    http_exchange *x = xcalloc(1, sizeof *x);
    x->server = server;
    x->request = request;
    x->connection = evhttp_request_get_connection(request);
    x->socket = evhttp_connection_get_bufferevent(x->connection);
    server->n_exchanges++;
    evhttp_request_set_on_complete_cb(request, on_written, x);
    evhttp_connection_set_closecb(x->connection, on_closed, x);
    watch_for_leaving(x->socket);
    server->handler(server->context, x);
}

static void resume_accepting(evutil_socket_t fd, short what, void *listener)
{
    (void)fd, (void)what;
    evconnlistener_enable(listener);
}

/* At the descriptor limit the socket stays readable, and the loop would spin. */
static void pause_accepting(struct evconnlistener *listener, void *unused)
{
    (void)unused;
    log_warn("cannot accept connections for now: %s", strerror(errno));
    evconnlistener_disable(listener);
    event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume_accepting, listener,
                    &ACCEPT_PAUSE);
}

static struct evconnlistener *listen_on(struct event_base *base, const char *host, int port, error *err)
{
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_PASSIVE}, *found;
    int failure = getaddrinfo(host, service, &hints, &found);
    if (failure) {
        error_set(err, "cannot listen on %s:%d: %s", host, port, gai_strerror(failure));
        return NULL;
    }
    unsigned flags = LEV_OPT_REUSEABLE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_CLOSE_ON_FREE;
    struct evconnlistener *listener = NULL;
    for (const struct addrinfo *at = found; at && !listener && failure != EADDRINUSE; at = at->ai_next) {
        listener =
            evconnlistener_new_bind(base, NULL, NULL, flags, LISTEN_BACKLOG, at->ai_addr, at->ai_addrlen);
        failure = errno;
    }
    freeaddrinfo(found);
    if (!listener)
        error_set(err, "cannot listen on %s:%d: %s", host, port, strerror(failure));
    return listener;
}

static int bound_port(int fd)
{
    struct sockaddr_storage address;
    socklen_t length = sizeof address;
    char service[16];
    CHECK(getsockname(fd, (struct sockaddr *)&address, &length) == 0);
    CHECK(getnameinfo((struct sockaddr *)&address, length, NULL, 0, service, sizeof service,
                      NI_NUMERICSERV) == 0);
    return (int)strtol(service, NULL, 10);
}

http_server *http_server_open(struct event_base *base, const char *host, int port, http_handler *handler,
                              void *context, error *err)
{
    struct evconnlistener *listener = listen_on(base, host, port, err);
    if (!listener)
        return NULL;
    int fd = evconnlistener_get_fd(listener), on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on); /* accepted sockets inherit it */
    evconnlistener_set_error_cb(listener, pause_accepting);

    http_server *server = xmalloc(sizeof *server);
    *server = (http_server){.http = evhttp_new(base),
                            .scratch = evbuffer_new(),
                            .handler = handler,
                            .context = context,
                            .port = bound_port(fd),
                            .keep_alive = true};
    CHECK(server->http && server->scratch && evhttp_bind_listener(server->http, listener));
    evhttp_set_bevcb(server->http, new_socket, NULL);
    evhttp_set_gencb(server->http, on_request, server);
    evhttp_set_allowed_methods(server->http, UINT16_MAX);
    evhttp_set_timeout_tv(server->http, &IDLE_TIMEOUT);
    evhttp_set_max_headers_size(server->http, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(server->http, MAX_READ_BODY_BYTES);
    /* Discards the rest of an oversized body, so that the client gets to read its 413. */
    evhttp_set_flags(server->http, EVHTTP_SERVER_LINGERING_CLOSE);
    return server;
}

void http_server_close(http_server *server)
{
    if (!server)
        return;
    evhttp_free(server->http);
    evbuffer_free(server->scratch);
    free(server);
}

int http_server_port(const http_server *server)
{
    return server->port;
}

void http_server_stop_keep_alive(http_server *server)
{
    server->keep_alive = false;
}

bool http_server_is_idle(const http_server *server)
{
    return !server->n_exchanges;
}

const char *http_method(const http_exchange *x)
{
    switch (evhttp_request_get_command(x->request)) {
    case EVHTTP_REQ_GET:
        return "GET";
    case EVHTTP_REQ_HEAD:
        return "HEAD";
    case EVHTTP_REQ_POST:
        return "POST";
    default:
        return "";
    }
}

const char *http_path(const http_exchange *x)
{
    const struct evhttp_uri *uri = evhttp_request_get_evhttp_uri(x->request);
    const char *path = uri ? evhttp_uri_get_path(uri) : NULL;
    return path ? path : "";
}

const char *http_header(const http_exchange *x, const char *name)
{
    return evhttp_find_header(evhttp_request_get_input_headers(x->request), name);
}

size_t http_body_length(const http_exchange *x)
{
    return evbuffer_get_length(evhttp_request_get_input_buffer(x->request));
}

void http_take_body(http_exchange *x, buf *out)
{
    struct evbuffer *body = evhttp_request_get_input_buffer(x->request);
    char piece[16384];
    for (int length; (length = evbuffer_remove(body, piece, sizeof piece)) > 0;)
        buf_append(out, piece, length);
}

void http_on_leave(http_exchange *x, void (*left)(void *context), void *context)
{
    x->left = left;
    x->context = context;
}

void http_add_header(http_exchange *x, const char *name, const char *value)
{
    evhttp_add_header(evhttp_request_get_output_headers(x->request), name, value);
}

static void add_common_headers(http_exchange *x, const char *content_type)
{
    http_add_header(x, "Content-Type", content_type);
    /* evhttp does not read the body of every method, and would take it for the next request. */
    if (!x->server->keep_alive || !*http_method(x))
        http_add_header(x, "Connection", "close");
}

void http_reply(http_exchange *x, int status, const buf *body)
{
    CHECK(!x->streaming);
    x->left = NULL;
    add_common_headers(x, "application/json");
    if (evhttp_request_get_command(x->request) != EVHTTP_REQ_HEAD)
        CHECK(evbuffer_add(evhttp_request_get_output_buffer(x->request), buf_text(body), body->length) == 0);
    evhttp_send_reply(x->request, status, status == 429 ? "Too Many Requests" : NULL, NULL);
}

static void start_stream(http_exchange *x)
{
    x->streaming = true;
    add_common_headers(x, "text/event-stream");
    http_add_header(x, "Cache-Control", "no-cache");
    http_add_header(x, "X-Accel-Buffering", "no");
    /* HTTP/1.0 has no chunks: only closing can end the stream. */
    if (x->request->major < 1 || (x->request->major == 1 && x->request->minor < 1))
        evhttp_remove_header(evhttp_request_get_input_headers(x->request), "Connection");
    evhttp_send_reply_start(x->request, HTTP_OK, NULL);
}

void http_stream_write(http_exchange *x, const buf *events)
{
    if (!x->streaming)
        start_stream(x);
    if (x->dropped)
        return;
    if (evbuffer_get_length(bufferevent_get_output(x->socket)) > HTTP_MAX_UNSENT_BYTES) {
        log_warn("dropping a client that does not read its stream");
        x->dropped = true;
        drop(x->socket);
        return;
    }
    CHECK(evbuffer_add(x->server->scratch, buf_text(events), events->length) == 0);
    evhttp_send_reply_chunk(x->request, x->server->scratch);
}

bool http_stream_started(const http_exchange *x)
{
    return x->streaming;
}

void http_stream_end(http_exchange *x)
{
    CHECK(x->streaming);
    x->left = NULL;
    /* A stream with a hole in it must not end as if it were whole. */
    if (!x->dropped)
        evhttp_send_reply_end(x->request);
}
