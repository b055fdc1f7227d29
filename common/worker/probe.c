#include "worker/probe.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/net.h"

enum { OUT_OF_FILES_PAUSE_MS = 100 };

static const char *const STATE_NAMES[] = {[VITALS_LOADING] = "loading",
                                          [VITALS_UNACCEPTED] = "unaccepted",
                                          [VITALS_READY] = "ready",
                                          [VITALS_DRAINING] = "draining",
                                          [VITALS_STUCK] = "stuck"};

/* evhttp limits neither the number of connections nor their lives, so the latest are remembered here. */
typedef struct {
    struct bufferevent *connection; /* a reference of our own, or NULL */
    struct event *deadline;
} client;

struct probe {
    const vitals *vitals;
    const char *leader;
    net_address address;
    pthread_t thread;

    /* The thread's, while it runs. */
    struct event_base *base;
    struct evhttp *http;
    struct evconnlistener *listener;
    struct event *stop;
    client clients[PROBE_MAX_CLIENTS]; /* a ring */
    size_t n_admitted;
};

static void reply(struct evhttp_request *request, int status, const char *word)
{
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    evhttp_add_header(headers, "Content-Type", "text/plain");
    evhttp_add_header(headers, "Allow", "GET, HEAD");
    evhttp_add_header(headers, "Connection", "close");
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD)
        evbuffer_add_printf(evhttp_request_get_output_buffer(request), "%s\n", word);
    evhttp_send_reply(request, status, NULL, NULL);
}

static bool has_path(const struct evhttp_request *request, const char *wanted)
{
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    return path && !strcmp(path, wanted);
}

static void answer(struct evhttp_request *request, void *context)
{
    const probe *p = context;
    vitals_state state = vitals_get(p->vitals, clock_ms());
    if (!(evhttp_request_get_command(request) & (EVHTTP_REQ_GET | EVHTTP_REQ_HEAD)))
        reply(request, HTTP_BADMETHOD, "only GET and HEAD are served");
    else if (has_path(request, "/health"))
        reply(request, state != VITALS_STUCK ? HTTP_OK : HTTP_SERVUNAVAIL, STATE_NAMES[state]);
    else if (has_path(request, "/ready"))
        reply(request, state == VITALS_READY ? HTTP_OK : HTTP_SERVUNAVAIL, STATE_NAMES[state]);
    else if (p->leader && has_path(request, "/leader"))
        reply(request, HTTP_OK, p->leader);
    else
        reply(request, HTTP_NOTFOUND, "only /health and /ready are served");
}

/* If evhttp is not yet done with the connection, it learns that the client has gone. */
static void dismiss(client *c)
{
    if (!c->connection)
        return;
    bufferevent_trigger_event(c->connection, BEV_EVENT_READING | BEV_EVENT_ERROR, 0);
    bufferevent_decref(c->connection);
    c->connection = NULL;
}

static void on_deadline(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    dismiss(context);
}

static struct bufferevent *admit(struct event_base *base, void *context)
{
    probe *p = context;
    client *c = &p->clients[p->n_admitted++ % PROBE_MAX_CLIENTS];
    dismiss(c);
    c->connection = bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE);
    CHECK(c->connection);
    bufferevent_incref(c->connection);
    bufferevent_setwatermark(c->connection, EV_READ, 0, (size_t)2 * PROBE_MAX_REQUEST_BYTES);
    evtimer_add(c->deadline, &(struct timeval){.tv_sec = PROBE_PATIENCE_S});
    /* One a turn, so that a crowd cannot push a client out before it has been read. */
    evconnlistener_disable(p->listener);
    return c->connection;
}

static void on_accept_failed(struct evconnlistener *listener, void *context)
{
    (void)listener, (void)context;
    poll(NULL, 0, OUT_OF_FILES_PAUSE_MS);
}

static void on_stop(evutil_socket_t fd, short what, void *base)
{
    (void)fd, (void)what;
    event_base_loopbreak(base);
}

static void *serve(void *argument)
{
    probe *p = argument;
    pthread_setname_np(pthread_self(), "probe");
    while (!event_base_got_break(p->base)) {
        evconnlistener_enable(p->listener);
        event_base_loop(p->base, EVLOOP_ONCE);
    }
    return NULL;
}

static int listen_on(const char *host, int port, net_address *bound, error *err)
{
    int fd = net_bind(host, port, bound, err);
    if (fd < 0 || listen(fd, SOMAXCONN) == 0)
        return fd;
    error_set(err, "cannot listen on %s port %d: %s", host, port, strerror(errno));
    close(fd);
    return -1;
}

/* Takes the socket. */
static void open_http(probe *p, int fd)
{
    p->http = evhttp_new(p->base);
    p->listener =
        evconnlistener_new(p->base, NULL, NULL, LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC, 0, fd);
    CHECK(p->http && p->listener && evhttp_bind_listener(p->http, p->listener));
    evconnlistener_set_error_cb(p->listener, on_accept_failed);
    evhttp_set_max_headers_size(p->http, PROBE_MAX_REQUEST_BYTES);
    evhttp_set_max_body_size(p->http, PROBE_MAX_REQUEST_BYTES);
    evhttp_set_bevcb(p->http, admit, p);
    evhttp_set_gencb(p->http, answer, p);
    for (client *c = p->clients; c < p->clients + PROBE_MAX_CLIENTS; c++)
        CHECK(c->deadline = evtimer_new(p->base, on_deadline, c));
}

probe *probe_open(const char *host, int port, const vitals *v, const char *leader, error *err)
{
    net_address address;
    int fd = listen_on(host, port, &address, err);
    if (fd < 0) {
        error_prefix(err, "--probe-port");
        return NULL;
    }
    probe *p = xmalloc(sizeof *p);
    *p = (probe){.vitals = v, .leader = leader, .address = address, .base = event_base_new()};
    CHECK(p->base);
    open_http(p, fd);
    p->stop = event_new(p->base, eventfd(0, EFD_CLOEXEC), EV_READ, on_stop, p->base);
    CHECK(p->stop && event_add(p->stop, NULL) == 0 && pthread_create(&p->thread, NULL, serve, p) == 0);
    return p;
}

void probe_close(probe *p)
{
    if (!p)
        return;
    int stop_fd = event_get_fd(p->stop);
    eventfd_write(stop_fd, 1);
    pthread_join(p->thread, NULL);
    event_free(p->stop);
    close(stop_fd);
    for (client *c = p->clients; c < p->clients + PROBE_MAX_CLIENTS; c++) {
        dismiss(c);
        event_free(c->deadline);
    }
    evhttp_free(p->http);
    event_base_free(p->base);
    free(p);
}

int probe_port(const probe *p)
{
    return net_port(&p->address);
}
