#include "router/control.h"

#include "base/clock.h"
#include "base/macros.h"
#include "rpc/rpc.h"

/* Then clients' sockets get their turn. */
enum { MESSAGES_PER_TURN = 64 };

struct control {
    struct event_base *base;
    rpc_inbox *inbox;
    char *address;
    cluster_key key;
    struct event *arrival, *timer;
    cluster *cluster;
};

typedef struct {
    rpc_link *rpc;
    struct event *writable;
} worker_link;

static void await_room(worker_link *link)
{
    if (rpc_link_has_backlog(link->rpc))
        event_add(link->writable, NULL);
}

static void on_writable(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    worker_link *link = context;
    rpc_link_flush(link->rpc);
    await_room(link);
}

static void *link_connect(void *context, const char *address, error *err)
{
    control *c = context;
    rpc_link *rpc = rpc_link_open(address, &c->key, err);
    if (!rpc)
        return NULL;
    worker_link *link = xmalloc(sizeof *link);
    *link = (worker_link){rpc, event_new(c->base, rpc_link_fd(rpc), EV_READ, on_writable, link)};
    CHECK(link->writable);
    return link;
}

static void link_disconnect(void *context)
{
    worker_link *link = context;
    event_free(link->writable);
    rpc_link_close(link->rpc);
    free(link);
}

static bool link_send(void *context, const Wire__ToWorker *message)
{
    worker_link *link = context;
    bool taken = rpc_link_send(link->rpc, &message->base);
    await_room(link);
    return taken;
}

static link_state link_probe(void *context)
{
    worker_link *link = context;
    if (rpc_link_broke(link->rpc))
        return LINK_BROKE;
    if (!rpc_link_connected(link->rpc))
        return LINK_CONNECTING;
    return rpc_link_has_backlog(link->rpc) ? LINK_BACKLOGGED : LINK_UP;
}

static void wake_at(void *context, int64_t time_ms)
{
    control *c = context;
    int64_t delay_ms = time_ms - clock_ms();
    delay_ms = MAX(delay_ms, 0);
    event_add(c->timer, &(struct timeval){delay_ms / 1000, delay_ms % 1000 * 1000});
}

static void on_arrival(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    control *c = context;
    Wire__ToRouter *message;
    for (int i = 0;
         i < MESSAGES_PER_TURN && (message = rpc_inbox_take(c->inbox, &wire__to_router__descriptor)); i++) {
        cluster_receive(c->cluster, message, clock_ms());
        rpc_message_free(message);
    }
}

/* Messages go first: a worker that has exited may have ended its replies before it did. */
static void on_timer(evutil_socket_t fd, short what, void *context)
{
    control *c = context;
    on_arrival(fd, what, c);
    cluster_tick(c->cluster, clock_ms());
}

control *control_open(struct event_base *base, const options *o, const cluster_config *config, error *err)
{
    rpc_inbox *inbox = rpc_inbox_open(o->control_host, o->control_port, &o->cluster_key, err);
    if (!inbox)
        return NULL;
    const net_address *bound = rpc_inbox_address(inbox);
    char host[NET_TEXT_SIZE];
    control *c = xmalloc(sizeof *c);
    cluster_io io = {c, link_connect, link_disconnect, link_send, link_probe, wake_at};
    *c = (control){.base = base,
                   .inbox = inbox,
                   .address = net_join(o->advertise_host ? o->advertise_host : net_format_host(bound, host),
                                       net_port(bound)),
                   .key = o->cluster_key,
                   .arrival = event_new(base, rpc_inbox_fd(inbox), EV_READ | EV_PERSIST, on_arrival, c),
                   .timer = evtimer_new(base, on_timer, c),
                   .cluster = cluster_create(config, &io)};
    CHECK(c->arrival && c->timer && event_add(c->arrival, NULL) == 0);
    return c;
}

void control_close(control *c)
{
    if (!c)
        return;
    cluster_free(c->cluster);
    event_free(c->timer);
    event_free(c->arrival);
    rpc_inbox_close(c->inbox);
    free(c->address);
    free(c);
}

const char *control_address(const control *c)
{
    return c->address;
}

cluster *control_cluster(const control *c)
{
    return c->cluster;
}

void control_refresh(control *c)
{
    on_timer(-1, EV_TIMEOUT, c);
}
