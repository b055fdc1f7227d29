/* Listens, and bounds the number of connections. */
#include <errno.h>
#include <event2/listener.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>

#include "base/log.h"
#include "router/http/connection.h"

enum { LISTEN_BACKLOG = 16384 };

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

http_server *http_server_open(struct event_base *base, const http_settings *settings,
                              const http_handlers *handlers, error *err)
{
    CHECK(!settings->tls_cert == !settings->tls_key);
    http_server *server = xmalloc(sizeof *server);
    *server = (http_server){.base = base,
                            .settings = *settings,
                            .handlers = *handlers,
                            .accept_timer = evtimer_new(base, resume_accepting, server),
                            .keep_alive = true};
    CHECK(server->accept_timer);
    TAILQ_INIT(&server->admitted);
    TAILQ_INIT(&server->others);
    if ((settings->tls_cert && !(server->tls = tls_load(settings->tls_cert, settings->tls_key, err))) ||
        !(server->listener = listen_on(base, settings->host, settings->port, err))) {
        http_server_close(server);
        return NULL;
    }
    int fd = evconnlistener_get_fd(server->listener), on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on); /* accepted sockets inherit it */
    server->port = bound_port(fd);
    evconnlistener_set_error_cb(server->listener, pause_accepting);
    evconnlistener_set_cb(server->listener, on_accept, server);
    return server;
}

void http_server_close(http_server *server)
{
    if (!server)
        return;
    while (server->n_connections)
        connection_close(TAILQ_FIRST(server->n_admitted ? &server->admitted : &server->others));
    if (server->listener)
        evconnlistener_free(server->listener);
    event_free(server->accept_timer);
    tls_free(server->tls);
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
    return !server->n_answering;
}
