/* Bounds what all connections together hold for clients that do not keep up: output that they have not
 * taken, and input that they sent ahead. */
#include <inttypes.h>

#include "base/clock.h"
#include "base/log.h"
#include "router/http/connection.h"

enum { WARNING_GAP_MS = 10000 };

void backlog_note_drop(http_server *server, const char *why)
{
    server->backlog.n_dropped++;
    if (clock_ms() < server->backlog.next_warning_ms)
        return;
    server->backlog.next_warning_ms = clock_ms() + WARNING_GAP_MS;
    log_warn("dropping a client, as %s (%" PRIu64 " dropped so far)", why, server->backlog.n_dropped);
}

/* It spares one connection's worth, since a single reply may be larger than the limit. */
static bool is_over_limit(const http_server *server)
{
    const http_exchange *first = TAILQ_FIRST(&server->backlog.behind);
    return first && server->backlog.bytes - first->backlog_bytes > server->settings.max_unread_bytes;
}

/* A timer runs after the loop's next round of writes. */
static void plan_shedding(http_server *server)
{
    if (is_over_limit(server) && !evtimer_pending(server->backlog.shedding, NULL))
        evtimer_add(server->backlog.shedding, &(struct timeval){0});
}

static void shed(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    http_server *server = context;
    /* Whoever fell behind since the last time may not have had a chance to take anything. */
    for (http_exchange *x; is_over_limit(server) && (x = TAILQ_FIRST(&server->backlog.behind))->behind_since <
                                                        server->backlog.n_sheddings;) {
        backlog_note_drop(server, "it has been behind longest and unread replies are at --max-unread-mib");
        connection_close(x);
    }
    server->backlog.n_sheddings++;
    plan_shedding(server);
}

static void account(http_exchange *x, size_t n_added, size_t n_removed)
{
    http_server *server = x->server;
    bool was_behind = x->backlog_bytes;
    x->backlog_bytes += n_added - n_removed;
    server->backlog.bytes += n_added - n_removed;
    if (was_behind && !x->backlog_bytes) {
        TAILQ_REMOVE(&server->backlog.behind, x, behind_entry);
    } else if (!was_behind && x->backlog_bytes) {
        TAILQ_INSERT_TAIL(&server->backlog.behind, x, behind_entry);
        x->behind_since = server->backlog.n_sheddings;
    }
    plan_shedding(server);
}

static void on_change(struct evbuffer *buffer, const struct evbuffer_cb_info *change, void *context)
{
    (void)buffer;
    account(context, change->n_added, change->n_deleted);
}

void backlog_init(http_server *server)
{
    TAILQ_INIT(&server->backlog.behind);
    server->backlog.shedding = evtimer_new(server->base, shed, server);
    CHECK(server->backlog.shedding);
}

void backlog_watch(http_exchange *x)
{
    CHECK(evbuffer_add_cb(bufferevent_get_input(x->socket), on_change, x) &&
          evbuffer_add_cb(bufferevent_get_output(x->socket), on_change, x));
}

void backlog_forget(http_exchange *x)
{
    evbuffer_remove_cb(bufferevent_get_input(x->socket), on_change, x);
    evbuffer_remove_cb(bufferevent_get_output(x->socket), on_change, x);
    account(x, 0, x->backlog_bytes);
}
