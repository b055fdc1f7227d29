#include "worker/routers.h"

#include <poll.h>
#include <pthread.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/macros.h"
#include "base/vec.h"

enum { LINGER_MS = 500 };

typedef struct {
    char *address;
    rpc_link *link;
    uint64_t session; /* 0 until the router has spoken */
    uint32_t epoch;
    int64_t heard_ms, reported_ms;
    bool has_news; /* the load changed since the last Status */
} router;

typedef struct {
    enum { ORDER_SEND, ORDER_REPORT, ORDER_STOP } kind;
    uint32_t link;
    uint8_t *packed;
    size_t length;
    worker_load *load;
} order;

struct routers {
    uint64_t worker_id;
    mailbox *orders, *events;
    worker_load engine_load; /* the engine thread's copy, to tell what is news */
    bool started;
    pthread_t thread;

    /* The link thread's, once started. */
    rpc_inbox *inbox;
    VEC(router) all;
    Wire__Status status;
    worker_load load;
};

static void end_session(routers *r, router *peer)
{
    if (peer->session)
        mailbox_post(r->events, &(router_event){(uint32_t)(peer - r->all.items), NULL});
    peer->session = 0;
}

/* The new epoch tells a router that is still there to start afresh, since messages may have been lost. */
static void lose(routers *r, router *peer, const char *cause)
{
    if (peer->session && r->load.n_requests)
        log_warn("dropping the requests of router %s: %s", peer->address, cause);
    end_session(r, peer);
    peer->epoch++;
    peer->reported_ms = 0;
}

static void receive(routers *r, Wire__ToWorker *message, int64_t now_ms)
{
    bool ours = message->worker == r->worker_id && message->link < r->all.count;
    if (ours) {
        router *peer = &r->all.items[message->link];
        if (peer->session != message->session)
            end_session(r, peer);
        peer->session = message->session;
        peer->heard_ms = now_ms;
    }
    if (ours && message->body_case != WIRE__TO_WORKER__BODY_PING)
        mailbox_post(r->events, &(router_event){message->link, message});
    else
        rpc_message_free(message);
}

static void send_status(routers *r, router *peer, int64_t now_ms)
{
    status_report report;
    worker_load_report(&r->load, &r->status, (uint32_t)(peer - r->all.items), &report);
    report.status.epoch = peer->epoch;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.worker = r->worker_id;
    message.body_case = WIRE__TO_ROUTER__BODY_STATUS;
    message.status = &report.status;
    rpc_link_send(peer->link, &message.base);
    peer->reported_ms = now_ms;
    peer->has_news = false;
}

static int64_t report_due_ms(const router *peer)
{
    return peer->reported_ms + (peer->has_news ? REPORT_INTERVAL_MS : RPC_HEARTBEAT_MS);
}

static void tend(routers *r, router *peer, int64_t now_ms)
{
    if (rpc_link_broke(peer->link))
        lose(r, peer, "the connection broke");
    if (peer->session && now_ms - peer->heard_ms > RPC_SILENCE_MS)
        lose(r, peer, "it went silent");
    rpc_link_flush(peer->link);
    if (now_ms >= report_due_ms(peer) && rpc_link_connected(peer->link))
        send_status(r, peer, now_ms);
}

static void forward(routers *r, const order *o)
{
    for (uint32_t link = 0; link < r->all.count; link++) {
        router *peer = &r->all.items[link];
        bool wanted = o->link == EVERY_ROUTER ? peer->session != 0 : o->link == link;
        if (wanted && !rpc_link_send_packed(peer->link, o->packed, o->length))
            lose(r, peer, "it stopped reading");
    }
}

/* False for ORDER_STOP. */
static bool obey(routers *r, const order *o)
{
    if (o->kind == ORDER_SEND) {
        forward(r, o);
        free(o->packed);
    } else if (o->kind == ORDER_REPORT) {
        r->load = *o->load;
        free(o->load);
        for (size_t i = 0; i < r->all.count; i++)
            r->all.items[i].has_news = true;
    }
    return o->kind != ORDER_STOP;
}

static void sleep_until_needed(const routers *r, int64_t now_ms)
{
    struct pollfd fds[2 + MAX_ROUTERS] = {{.fd = mailbox_fd(r->orders), .events = POLLIN},
                                          {.fd = rpc_inbox_fd(r->inbox), .events = POLLIN}};
    nfds_t n_fds = 2;
    int64_t wake_ms = now_ms + RPC_HEARTBEAT_MS;
    for (size_t i = 0; i < r->all.count; i++) {
        const router *peer = &r->all.items[i];
        bool connected = rpc_link_connected(peer->link);
        if (!connected || rpc_link_has_backlog(peer->link))
            fds[n_fds++] = (struct pollfd){.fd = rpc_link_fd(peer->link), .events = POLLIN};
        if (connected)
            wake_ms = MIN(wake_ms, report_due_ms(peer));
    }
    poll(fds, n_fds, (int)MAX(0, wake_ms - now_ms));
}

static void linger(const routers *r)
{
    int64_t deadline_ms = clock_ms() + LINGER_MS;
    for (size_t i = 0; i < r->all.count; i++) {
        rpc_link *link = r->all.items[i].link;
        while (rpc_link_has_backlog(link) && rpc_link_connected(link) && clock_ms() < deadline_ms) {
            poll(&(struct pollfd){.fd = rpc_link_fd(link), .events = POLLIN}, 1, REPORT_INTERVAL_MS);
            rpc_link_flush(link);
        }
    }
}

static void *serve(void *argument)
{
    routers *r = argument;
    for (bool running = true; running;) {
        order next;
        while (running && mailbox_take(r->orders, &next))
            running = obey(r, &next);
        int64_t now_ms = clock_ms();
        for (Wire__ToWorker *message; (message = rpc_inbox_take(r->inbox, &wire__to_worker__descriptor));)
            receive(r, message, now_ms);
        for (size_t i = 0; i < r->all.count; i++)
            tend(r, &r->all.items[i], now_ms);
        if (running)
            sleep_until_needed(r, now_ms);
    }
    linger(r);
    return NULL;
}

static bool dial(routers *r, const char *addresses, error *err)
{
    for (const char *at = addresses;; at++) {
        size_t length = strcspn(at, ",");
        if (r->all.count == MAX_ROUTERS)
            return FAIL(err, "--router names more than %d routers", MAX_ROUTERS);
        router peer = {.address = xformat("%.*s", (int)length, at)};
        peer.link = rpc_link_open(peer.address, err);
        vec_push(&r->all, peer);
        if (!peer.link) {
            error_prefix(err, "--router");
            return false;
        }
        at += length;
        if (!*at)
            return true;
    }
}

routers *routers_open(const char *host, const char *addresses, uint64_t worker_id, error *err)
{
    routers *r = xcalloc(1, sizeof *r);
    r->worker_id = worker_id;
    r->orders = mailbox_create(sizeof(order));
    r->events = mailbox_create(sizeof(router_event));
    r->inbox = rpc_inbox_open(host, 0, err);
    if (r->inbox && dial(r, addresses, err))
        return r;
    routers_close(r);
    return NULL;
}

void routers_start(routers *r, const Wire__Status *status, const worker_load *load)
{
    r->status = *status;
    r->status.address = (char *)rpc_inbox_address(r->inbox);
    r->load = r->engine_load = *load;
    r->started = true;
    CHECK(pthread_create(&r->thread, NULL, serve, r) == 0);
}

void routers_close(routers *r)
{
    if (!r)
        return;
    if (r->started) {
        mailbox_post(r->orders, &(order){.kind = ORDER_STOP});
        pthread_join(r->thread, NULL);
    }
    for (router_event event; mailbox_take(r->events, &event);)
        rpc_message_free(event.message);
    for (size_t i = 0; i < r->all.count; i++) {
        rpc_link_close(r->all.items[i].link);
        free(r->all.items[i].address);
    }
    vec_free(&r->all);
    rpc_inbox_close(r->inbox);
    mailbox_free(r->orders);
    mailbox_free(r->events);
    free(r);
}

mailbox *routers_events(routers *r)
{
    return r->events;
}

void routers_send(routers *r, uint32_t link, Wire__ToRouter *message)
{
    message->worker = r->worker_id;
    order o = {.kind = ORDER_SEND, .link = link, .length = wire__to_router__get_packed_size(message)};
    o.packed = xmalloc(o.length);
    wire__to_router__pack(message, o.packed);
    mailbox_post(r->orders, &o);
}

void routers_report(routers *r, const worker_load *load)
{
    if (memcmp(load, &r->engine_load, sizeof *load) == 0)
        return;
    r->engine_load = *load;
    mailbox_post(r->orders, &(order){.kind = ORDER_REPORT, .load = xmemdup(load, sizeof *load)});
}
