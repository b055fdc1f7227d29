/* Listens, and bounds the number of connections. */
#include <errno.h>
#include <event2/listener.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include "base/log.h"
#include "base/net.h"
#include "router/http/connection.h"

enum { LISTEN_BACKLOG = 16384, KERNEL_UNSENT_BYTES = 16 << 10 };

static const struct timeval ACCEPT_PAUSE = {.tv_usec = 500000};

static void on_accept(struct evconnlistener *listener, evutil_socket_t fd, struct sockaddr *peer,
                      int peer_length, void *context)
{
    (void)listener, (void)peer, (void)peer_length;
    http_server *server = context;
    /* Connections that say nothing must not keep out one that will. */
    if (server->n_connections >= server->settings.max_connections + HTTP_SPARE_CONNECTIONS)
        connection_close(TAILQ_FIRST(&server->others));
    connection_open(server, fd);
}

static void resume_accepting(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    evconnlistener_enable(((http_server *)context)->listener);
}

/* At the descriptor limit the socket stays readable, and the loop would spin. */
static void pause_accepting(struct evconnlistener *listener, void *context)
{
    log_warn("cannot accept connections for now: %s", strerror(errno));
    evconnlistener_disable(listener);
    event_add(((http_server *)context)->accept_timer, &ACCEPT_PAUSE);
}

static bool listen_for_clients(http_server *server, error *err)
{
    net_address bound;
    int fd = net_bind(server->settings.host, server->settings.port, &bound, err);
    if (fd < 0)
        return false;
    /* Accepted sockets inherit these. Without the second, the kernel would keep megabytes for each client
     * that does not read. */
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){KERNEL_UNSENT_BYTES}, sizeof(int));
    server->port = net_port(&bound);
    server->listener = evconnlistener_new(server->base, on_accept, server,
                                          LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_CLOSE_ON_FREE, LISTEN_BACKLOG, fd);
    if (!server->listener) {
        error_set(err, "cannot listen on %s port %d: %s", server->settings.host, server->port,
                  strerror(errno));
        close(fd);
        return false;
    }
    evconnlistener_set_error_cb(server->listener, pause_accepting);
    return true;
}

http_server *http_server_open(struct event_base *base, const http_settings *settings,
                              const http_handlers *handlers, error *err)
{
    CHECK(!settings->tls_cert == !settings->tls_key);
    http_server *server = xmalloc(sizeof *server);
    *server = (http_server){.base = base,
                            .settings = *settings,
                            .handlers = *handlers,
                            .admissions.limit = settings->max_connections,
                            .memory.limit = settings->max_buffered_bytes,
                            .accept_timer = evtimer_new(base, resume_accepting, server),
                            .keep_alive = true};
    CHECK(server->accept_timer);
    TAILQ_INIT(&server->admitted);
    TAILQ_INIT(&server->others);
    backlog_init(server);
    if ((settings->tls_cert && !(server->tls = tls_load(settings->tls_cert, settings->tls_key, err))) ||
        !listen_for_clients(server, err)) {
        http_server_close(server);
        return NULL;
    }
    return server;
}

void http_server_close(http_server *server)
{
    if (!server)
        return;
    while (server->n_connections)
        connection_close(TAILQ_FIRST(server->admissions.used ? &server->admitted : &server->others));
    if (server->listener)
        evconnlistener_free(server->listener);
    quota_free(&server->admissions);
    quota_free(&server->memory);
    event_free(server->accept_timer);
    event_free(server->backlog.shedding);
    tls_free(server->tls);
    free(server);
}

bool http_server_reload_tls(http_server *server, error *err)
{
    tls_identity *fresh = tls_load(server->settings.tls_cert, server->settings.tls_key, err);
    if (!fresh)
        return false;
    tls_free(server->tls); /* Each open connection has its own reference. */
    server->tls = fresh;
    return true;
}

int http_server_port(const http_server *server)
{
    return server->port;
}

void http_server_stop_keep_alive(http_server *server)
{
    server->keep_alive = false;
}

http_load http_server_load(const http_server *server)
{
    return (http_load){.n_connections = server->n_connections,
                       .body_bytes = server->memory.used,
                       .unread_bytes = server->backlog.bytes,
                       .n_dropped = server->backlog.n_dropped};
}

bool http_server_is_idle(const http_server *server)
{
    return !server->n_answering;
}
