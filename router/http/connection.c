/* A connection's life: it reads a request, waits for the reply to go out, and starts again or closes. */
#include "router/http/connection.h"

#include <stdarg.h>
#include <stdio.h>
#include <sys/socket.h>

#include "base/clock.h"

enum { MAX_PIPELINED_BYTES = 1 << 20, MAX_WRITE_BYTES = 1 << 20, MAX_READ_BYTES = 64 << 10 };

static struct timeval interval(int64_t ms)
{
    return (struct timeval){.tv_sec = ms / 1000, .tv_usec = ms % 1000 * 1000};
}

static void set_deadline(http_exchange *x, int64_t in_ms)
{
    struct timeval in = interval(in_ms);
    event_add(x->deadline, &in);
}

static int64_t time_allowed_ms(const http_exchange *x, size_t n_bytes)
{
    return x->server->settings.patience_ms + (int64_t)(n_bytes * 1000 / HTTP_MIN_BYTES_PER_S);
}

static bool is_answering(connection_phase phase)
{
    return phase == ANSWERING || phase == FLUSHING;
}

static void enter(http_exchange *x, connection_phase phase)
{
    x->server->n_answering += is_answering(phase);
    x->server->n_answering -= is_answering(x->phase);
    x->phase = phase;
    event_del(x->deadline);
}

/* Puts it last in its list. False if there is no room for it there. */
static bool set_admitted(http_exchange *x, bool admitted)
{
    http_server *server = x->server;
    connection_list *from = x->request.admitted ? &server->admitted : &server->others;
    connection_list *to = admitted ? &server->admitted : &server->others;
    TAILQ_REMOVE(from, x, entry);
    TAILQ_INSERT_TAIL(to, x, entry);
    return quota_hold(&server->admissions, x->request.owner, &x->request.admitted, admitted);
}

static void release_body(http_exchange *x)
{
    x->request.body_bytes = 0;
    http_hold(x, 0);
    buf_free(&x->request.body);
}

static void forget_request(http_exchange *x)
{
    set_admitted(x, false);
    release_body(x);
    http_head_free(&x->request.head);
    buf_free(&x->request.reply_headers);
    x->request = (request_state){0};
}

/* Otherwise the kernel would go on holding its share of a broken reply, and then end it as if it were whole.
 */
static void reset_on_close(const http_exchange *x)
{
    struct linger none = {.l_onoff = 1};
    setsockopt(bufferevent_getfd(x->socket), SOL_SOCKET, SO_LINGER, &none, sizeof none);
}

void connection_close(http_exchange *x)
{
    if (x->request.left)
        x->request.left(x->request.context);
    if (x->request.aborted || evbuffer_get_length(bufferevent_get_output(x->socket)))
        reset_on_close(x);
    enter(x, LINGERING);
    forget_request(x);
    backlog_forget(x);
    TAILQ_REMOVE(&x->server->others, x, entry);
    x->server->n_connections--;
    event_free(x->deadline);
    bufferevent_free(x->socket);
    free(x);
}

void http_stream_abort(http_exchange *x)
{
    x->request.left = x->request.caught_up = NULL;
    x->request.aborted = true;
    event_active(x->deadline, EV_TIMEOUT, 0);
}

void http_await_reader(http_exchange *x, void (*caught_up)(void *context))
{
    if (x->request.caught_up)
        return;
    size_t n_unsent = evbuffer_get_length(bufferevent_get_output(x->socket));
    x->request.caught_up = caught_up;
    set_deadline(x, x->server->settings.idle_ms + time_allowed_ms(x, n_unsent));
    if (!n_unsent)
        bufferevent_trigger(x->socket, EV_WRITE, BEV_TRIG_DEFER_CALLBACKS);
}

__attribute__((format(printf, 4, 5))) static void refuse(http_exchange *x, int status, const char *code,
                                                         const char *format, ...)
{
    error why;
    va_list args;
    va_start(args, format);
    vsnprintf(why.message, sizeof why.message, format, args);
    va_end(args);
    enter(x, ANSWERING);
    x->server->handlers.on_refusal(x->server->handlers.context, x, status, code, why.message);
    CHECK(x->phase == FLUSHING);
}

static void read_body(http_exchange *x)
{
    http_server *server = x->server;
    request_state *r = &x->request;
    const http_settings *limits = &server->settings;
    frame_status status =
        frame_body(&r->frame, bufferevent_get_input(x->socket), limits->max_body_bytes, &r->body);
    /* Bytes count once they have come, or announcing a body would be enough to keep others out. */
    r->body_bytes = r->body.length;
    bool has_memory = http_hold(x, 0);
    if (status == FRAME_TOO_LARGE) {
        refuse(x, 413, "request_too_large", "the body is larger than the limit of %zu MiB",
               limits->max_body_bytes >> 20);
    } else if (status == FRAME_MALFORMED) {
        refuse(x, 400, "invalid_http", "the body's chunks are malformed");
    } else if (r->body.length > HTTP_SMALL_BODY_BYTES && !has_memory) {
        refuse(x, 503, "overloaded",
               "the memory of open requests is at its limit of %zu MiB, or at this key's part of it",
               limits->max_buffered_bytes >> 20);
    } else if (status == FRAME_COMPLETE) {
        r->fully_read = true;
        enter(x, ANSWERING);
        server->handlers.on_body(server->handlers.context, x);
    } else if (r->head.expects_continue) {
        static const char GO_ON[] = "HTTP/1.1 100 Continue\r\n\r\n";
        r->head.expects_continue = false;
        bufferevent_write(x->socket, GO_ON, strlen(GO_ON));
    }
}

void http_read_body(http_exchange *x, uint64_t owner)
{
    request_state *r = &x->request;
    size_t limit = x->server->settings.max_connections;
    r->owner = owner;
    if (!set_admitted(x, true)) {
        set_admitted(x, false);
        refuse(x, 503, "overloaded",
               "the router is at its limit of %zu connections with a request, or at this key's part of it",
               limit);
        return;
    }
    r->frame = frame_body_start(&r->head);
    r->body_started_ms = clock_ms();
    enter(x, READING_BODY);
    set_deadline(x, time_allowed_ms(x, 0));
}

static void read_head(http_exchange *x)
{
    http_head *head = &x->request.head;
    bool begun = head->text.capacity; /* not its length, or empty lines would put the deadline off */
    frame_status status = frame_head(bufferevent_get_input(x->socket), &head->text);
    error why;
    if (status == FRAME_INCOMPLETE) {
        if (!begun && head->text.length)
            set_deadline(x, time_allowed_ms(x, 0));
    } else if (status == FRAME_TOO_LARGE) {
        refuse(x, 431, "headers_too_large", "the headers are larger than the limit of %d KiB",
               HTTP_MAX_HEAD_BYTES >> 10);
    } else if (!http_head_parse(head, &why)) {
        refuse(x, 400, "invalid_http", "%s", why.message);
    } else {
        x->request.fully_read = !head->chunked && !head->body_bytes;
        set_admitted(x, false);
        enter(x, ANSWERING);
        x->server->handlers.on_head(x->server->handlers.context, x);
        CHECK(x->phase != ANSWERING);
    }
}

/* libevent 2.1 reads 4 KiB in a turn of the loop, and under load turns are long. It still gets to see an end
 * or an error, on its next read. */
static void read_more(const http_exchange *x, struct evbuffer *input)
{
    char data[MAX_READ_BYTES];
    ssize_t length = x->server->tls ? 0 : recv(bufferevent_getfd(x->socket), data, sizeof data, MSG_DONTWAIT);
    if (length <= 0)
        return;
    evbuffer_unfreeze(input, false);
    CHECK(evbuffer_add(input, data, length) == 0);
    evbuffer_freeze(input, false);
}

static void on_readable(struct bufferevent *socket, void *context)
{
    http_exchange *x = context;
    struct evbuffer *input = bufferevent_get_input(socket);
    if (x->phase == READING_BODY || x->phase == LINGERING)
        read_more(x, input);
    if (x->phase == READING_HEAD)
        read_head(x);
    if (x->phase == READING_BODY)
        read_body(x);
    /* Reading goes on during a reply, since only that shows a client leaving. */
    if (x->phase == LINGERING || x->request.closing)
        evbuffer_drain(input, evbuffer_get_length(input));
    else if (evbuffer_get_length(input) > MAX_PIPELINED_BYTES)
        connection_close(x);
}

void connection_flush(http_exchange *x)
{
    enter(x, FLUSHING);
    x->request.caught_up = NULL;
    release_body(x);
    size_t n_unsent = evbuffer_get_length(bufferevent_get_output(x->socket));
    set_deadline(x, time_allowed_ms(x, n_unsent));
    if (!n_unsent)
        bufferevent_trigger(x->socket, EV_WRITE, BEV_TRIG_DEFER_CALLBACKS);
}

static void linger(http_exchange *x)
{
    enter(x, LINGERING);
    if (x->server->tls)
        tls_finish(x->socket);
    shutdown(bufferevent_getfd(x->socket), SHUT_WR);
    set_deadline(x, time_allowed_ms(x, 0));
}

static void resume_handler(http_exchange *x)
{
    void (*caught_up)(void *context) = x->request.caught_up;
    x->request.caught_up = NULL;
    event_del(x->deadline);
    caught_up(x->request.context);
}

static void on_written(struct bufferevent *socket, void *context)
{
    http_exchange *x = context;
    if (evbuffer_get_length(bufferevent_get_output(socket)))
        return;
    if (x->phase != FLUSHING) {
        if (x->request.caught_up)
            resume_handler(x);
        return;
    }
    bool closing = x->request.closing;
    forget_request(x);
    if (x->input_ended) {
        connection_close(x);
    } else if (closing) {
        linger(x);
    } else {
        enter(x, READING_HEAD);
        set_deadline(x, x->server->settings.idle_ms);
        on_readable(socket, x);
    }
}

static void on_event(struct bufferevent *socket, short what, void *context)
{
    (void)socket;
    http_exchange *x = context;
    if (what == BEV_EVENT_CONNECTED)
        return; /* the TLS handshake */
    if (what == (BEV_EVENT_WRITING | BEV_EVENT_TIMEOUT))
        backlog_note_drop(x->server, "it has stopped reading");
    /* A client that only closed its own side still reads a reply that is ready. */
    if (what == (BEV_EVENT_READING | BEV_EVENT_EOF) && x->phase == FLUSHING && !x->server->tls)
        x->input_ended = true;
    else
        connection_close(x);
}

static void on_deadline(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    http_exchange *x = context;
    const request_state *r = &x->request;
    if (x->phase == READING_BODY) {
        int64_t left_ms = r->body_started_ms + time_allowed_ms(x, r->body.length) - clock_ms();
        if (left_ms > 0)
            set_deadline(x, left_ms);
        else
            refuse(x, 408, "request_timeout", "the body came slower than the limit of %d KiB a second",
                   HTTP_MIN_BYTES_PER_S >> 10);
    } else if (x->phase == READING_HEAD && r->head.text.length) {
        refuse(x, 408, "request_timeout", "the headers took longer than the limit of %g s",
               x->server->settings.patience_ms / 1000.0);
    } else {
        if (x->phase == FLUSHING || r->caught_up)
            backlog_note_drop(x->server, "it reads its reply too slowly");
        connection_close(x);
    }
}

void connection_open(http_server *server, int fd)
{
    http_exchange *x = xcalloc(1, sizeof *x);
    x->server = server;
    x->socket = server->tls ? tls_accept(server->tls, server->base, fd)
                            : bufferevent_socket_new(server->base, fd, BEV_OPT_CLOSE_ON_FREE);
    x->deadline = evtimer_new(server->base, on_deadline, x);
    CHECK(x->socket && x->deadline);
    TAILQ_INSERT_TAIL(&server->others, x, entry);
    server->n_connections++;
    backlog_watch(x);
    struct timeval stalled = interval(server->settings.idle_ms);
    bufferevent_setcb(x->socket, on_readable, on_written, on_event, x);
    bufferevent_set_timeouts(x->socket, NULL, &stalled);
    bufferevent_set_max_single_write(x->socket, MAX_WRITE_BYTES);
    set_deadline(x, server->settings.idle_ms);
    if (bufferevent_enable(x->socket, EV_READ) != 0)
        connection_close(x);
}
