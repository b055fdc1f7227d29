#include "worker/routers.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/macros.h"
#include "base/vec.h"
#include "worker/discovery.h"
#include "worker/session.h"

enum {
    LINGER_MS = 500,
    UNANSWERED_MS = RPC_SILENCE_MS + 2000,
    WARNING_INTERVAL_MS = 60000,
    STUCK_EXIT_MS = 300000
};

typedef struct {
    route route;
    uint32_t name; /* on the wire: its number plus a multiple of MAX_ROUTERS that is new at each dialling */
    rpc_link *link;
    session session;
    int64_t reported_ms, next_warning_ms;
    bool has_news; /* the load changed since the last Status */
} router;

typedef struct {
    enum { ORDER_START, ORDER_SEND, ORDER_REPORT, ORDER_STOP } kind;
    uint32_t link;
    uint8_t *packed;
    size_t length;
    worker_load *load;
} order;

struct routers {
    uint64_t worker_id;
    cluster_key key;
    vitals *vitals;
    discovery *discovery;
    mailbox *orders, *events;
    worker_load engine_load; /* the engine thread's copy, to tell what is news */
    pthread_t thread;

    /* The link thread's. */
    rpc_inbox *inbox;
    route_vec listed;
    VEC(router) all;
    uint32_t n_dialled;
    int64_t unaccepted_until_ms;
    bool stuck;
    bool loaded; /* until then, `status` and `load` are the engine thread's */
    Wire__Role role;
    Wire__Status status;
    worker_load load;
};

/* What the engine calls it. */
static uint32_t number_of(const router *peer)
{
    return peer->name % MAX_ROUTERS;
}

static void drop_requests(routers *r, const router *peer)
{
    mailbox_post(r->events, &(router_event){number_of(peer), NULL});
}

static void lose(routers *r, router *peer, const char *cause)
{
    peer->reported_ms = 0;
    if (!session_break(&peer->session))
        return;
    if (r->load.n_requests)
        log_warn("dropping the requests of router %s: %s", peer->route.router, cause);
    drop_requests(r, peer);
}

static router *find_router(routers *r, uint32_t number)
{
    for (size_t i = 0; i < r->all.count; i++)
        if (number_of(&r->all.items[i]) == number)
            return &r->all.items[i];
    return NULL;
}

static void receive(routers *r, Wire__ToWorker *message, int64_t now_ms)
{
    router *peer = find_router(r, message->link % MAX_ROUTERS);
    bool ours = r->loaded && message->worker == r->worker_id && peer && peer->name == message->link;
    session_verdict verdict = ours ? session_hear(&peer->session, message->session, now_ms) : SESSION_STALE;
    if (verdict == SESSION_REPLACED)
        drop_requests(r, peer);
    if (verdict == SESSION_STALE || r->stuck || message->body_case == WIRE__TO_WORKER__BODY_PING) {
        rpc_message_free(message);
        return;
    }
    message->link = number_of(peer);
    mailbox_post(r->events, &(router_event){message->link, message});
}

/* Pieces of pixels may come back to back for long, so what the engine has to send gets a turn after each. */
static void take_messages(routers *r, int64_t now_ms)
{
    for (Wire__ToWorker *message; (message = rpc_inbox_take(r->inbox, &wire__to_worker__descriptor));) {
        bool is_piece = message->body_case == WIRE__TO_WORKER__BODY_PIXELS;
        receive(r, message, now_ms);
        if (is_piece)
            return;
    }
}

static void send_status(routers *r, router *peer, int64_t now_ms)
{
    status_report report;
    worker_load_report(&r->load, &r->status, number_of(peer), &report);
    report.status.link = peer->name;
    report.status.address = peer->route.own;
    if (r->stuck)
        report.status.state = WIRE__WORKER_STATE__WORKER_STUCK;
    report.status.epoch = peer->session.epoch;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.worker = r->worker_id;
    message.body_case = WIRE__TO_ROUTER__BODY_STATUS;
    message.status = &report.status;
    rpc_link_send(peer->link, &message.base);
    peer->reported_ms = now_ms;
    peer->has_news = false;
}

/* Routers do not answer this, so only a connection that fails is a reason to dial again. */
static void send_loading(const routers *r, router *peer, int64_t now_ms)
{
    Wire__Loading loading = WIRE__LOADING__INIT;
    loading.role = r->role;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.worker = r->worker_id;
    message.body_case = WIRE__TO_ROUTER__BODY_LOADING;
    message.loading = &loading;
    rpc_link_send(peer->link, &message.base);
    peer->reported_ms = peer->session.heard_ms = now_ms;
}

static int64_t report_due_ms(const router *peer)
{
    return peer->reported_ms + (peer->has_news ? REPORT_INTERVAL_MS : RPC_HEARTBEAT_MS);
}

static void tend(routers *r, router *peer, int64_t now_ms)
{
    if (rpc_link_broke(peer->link))
        lose(r, peer, "the connection broke");
    if (session_is_silent(&peer->session, now_ms))
        lose(r, peer, "it went silent");
    rpc_link_flush(peer->link);
    if (now_ms < report_due_ms(peer) || !rpc_link_connected(peer->link))
        return;
    if (r->loaded)
        send_status(r, peer, now_ms);
    else
        send_loading(r, peer, now_ms);
}

/* A new epoch makes routers move their requests at once, and afterwards ask for what was ignored meanwhile.
 */
static void check_engine(routers *r, int64_t now_ms)
{
    bool stuck = vitals_get(r->vitals, now_ms) == VITALS_STUCK;
    if (vitals_get(r->vitals, now_ms - STUCK_EXIT_MS) == VITALS_STUCK) {
        log_error("the engine is still stuck; exiting, to be restarted");
        _exit(1); /* main is the thread that is stuck */
    }
    if (stuck == r->stuck)
        return;
    r->stuck = stuck;
    if (stuck)
        log_error("the engine is stuck in a step (see --step-timeout); taking no requests until it ends");
    else
        log_info("the engine is running again");
    for (size_t i = 0; i < r->all.count; i++)
        lose(r, &r->all.items[i], stuck ? "the engine is stuck" : "the engine was stuck");
}

/* A router refuses by not answering, whatever its cause: weights, protocol, token or an address that it
 * cannot reach. One that fell silent in a session has gone rather than refused. The verdict outlasts a
 * redial. */
static void check_acceptance(routers *r, int64_t now_ms)
{
    for (size_t i = 0; i < r->all.count; i++) {
        const router *peer = &r->all.items[i];
        if (peer->session.id) {
            r->unaccepted_until_ms = 0;
            break;
        }
        if (rpc_link_connected(peer->link) && now_ms - peer->session.heard_ms <= RPC_SILENCE_MS)
            r->unaccepted_until_ms = now_ms + RPC_SILENCE_MS;
    }
    r->vitals->unaccepted = now_ms < r->unaccepted_until_ms;
}

static void warn_unanswered(router *peer, int64_t now_ms)
{
    if (now_ms < peer->next_warning_ms)
        return;
    peer->next_warning_ms = now_ms + WARNING_INTERVAL_MS;
    if (rpc_link_connected(peer->link))
        log_warn(
            "router %s does not answer: it has refused this worker, its cluster token differs, or it cannot "
            "reach this worker at %s; see its log",
            peer->route.router, peer->route.own);
    else
        log_warn("cannot connect to router %s; still trying", peer->route.router);
}

/* After a host was silent, TCP would wait minutes between tries. */
static void redial(routers *r, router *peer, int64_t now_ms)
{
    rpc_link *fresh = rpc_link_open(peer->route.router, &r->key, &(error){0});
    if (fresh) {
        rpc_link_close(peer->link);
        peer->link = fresh;
    }
    peer->session.heard_ms = now_ms;
}

/* A router that is stopping leaves its name first and finishes its replies afterwards, so only its own
 * silence or a closed connection ends a link. */
static void review_idle_links(routers *r, int64_t now_ms)
{
    for (size_t i = r->all.count; i-- > 0;) {
        router *peer = &r->all.items[i];
        bool unanswered = now_ms - peer->session.heard_ms > UNANSWERED_MS;
        if (peer->session.id || (!unanswered && rpc_link_connected(peer->link)))
            continue;
        if (!routes_hold(&r->listed, &peer->route)) {
            log_info("router %s is gone and no longer listed", peer->route.router);
            rpc_link_close(peer->link);
            vec_remove(&r->all, i);
        } else if (unanswered) {
            warn_unanswered(peer, now_ms);
            redial(r, peer, now_ms);
        }
    }
}

static bool is_dialled(const routers *r, const route *wanted)
{
    for (size_t i = 0; i < r->all.count; i++)
        if (memcmp(&r->all.items[i].route, wanted, sizeof *wanted) == 0)
            return true;
    return false;
}

/* One that finds no number or no socket free gets another chance at the next turn. */
static void dial_listed(routers *r, int64_t now_ms)
{
    for (size_t i = 0; i < r->listed.count && r->all.count < MAX_ROUTERS; i++) {
        const route *next = &r->listed.items[i];
        rpc_link *link = is_dialled(r, next) ? NULL : rpc_link_open(next->router, &r->key, &(error){0});
        if (!link)
            continue;
        uint32_t number = 0;
        while (find_router(r, number))
            number++;
        uint32_t name = number + MAX_ROUTERS * r->n_dialled++;
        vec_push(&r->all, (router){.route = *next, .name = name, .link = link, .session.heard_ms = now_ms});
    }
}

/* Without a session, the message is about requests that the router has forgotten. */
static void forward(routers *r, const order *o)
{
    for (size_t i = 0; i < r->all.count; i++) {
        router *peer = &r->all.items[i];
        bool wanted = peer->session.id && (o->link == EVERY_ROUTER || o->link == number_of(peer));
        if (wanted && !rpc_link_send_packed(peer->link, &wire__to_router__descriptor, o->packed, o->length))
            lose(r, peer, "it stopped reading");
    }
}

/* False for ORDER_STOP. */
static bool obey(routers *r, const order *o)
{
    if (o->kind == ORDER_START) {
        r->loaded = true;
        for (size_t i = 0; i < r->all.count; i++)
            r->all.items[i].reported_ms = 0;
    } else if (o->kind == ORDER_SEND) {
        forward(r, o);
        free(o->packed);
    } else if (o->kind == ORDER_REPORT) {
        for (size_t i = 0; i < r->all.count; i++) {
            r->all.items[i].has_news = true;
            if (o->load->draining != r->load.draining) /* at once: an idle worker is about to exit */
                r->all.items[i].reported_ms = 0;
        }
        r->load = *o->load;
        free(o->load);
    }
    return o->kind != ORDER_STOP;
}

static void sleep_until_needed(const routers *r, int64_t now_ms)
{
    struct pollfd fds[3 + MAX_ROUTERS] = {{.fd = discovery_fd(r->discovery), .events = POLLIN},
                                          {.fd = mailbox_fd(r->orders), .events = POLLIN},
                                          {.fd = rpc_inbox_fd(r->inbox), .events = POLLIN}};
    nfds_t n_fds = 3;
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
        check_engine(r, now_ms);
        take_messages(r, now_ms);
        for (size_t i = 0; i < r->all.count; i++)
            tend(r, &r->all.items[i], now_ms);
        check_acceptance(r, now_ms);
        discovery_take(r->discovery, &r->listed);
        review_idle_links(r, now_ms);
        dial_listed(r, now_ms);
        if (running)
            sleep_until_needed(r, now_ms);
    }
    linger(r);
    return NULL;
}

routers *routers_open(const options *flags, uint64_t worker_id, Wire__Role wire_role, vitals *v, error *err)
{
    routers *r = xcalloc(1, sizeof *r);
    r->worker_id = worker_id;
    r->key = flags->cluster_key;
    r->role = wire_role;
    r->vitals = v;
    r->orders = mailbox_create(sizeof(order));
    r->events = mailbox_create(sizeof(router_event));
    r->inbox = rpc_inbox_open(flags->control_host, flags->control_port, &r->key, err);
    if (r->inbox)
        r->discovery = discovery_open(flags->router, rpc_inbox_address(r->inbox), flags->advertise_host, err);
    if (!r->discovery) {
        routers_close(r);
        return NULL;
    }
    CHECK(pthread_create(&r->thread, NULL, serve, r) == 0);
    return r;
}

net_address routers_kv_address(routers *r)
{
    return discovery_kv_address(r->discovery);
}

void routers_start(routers *r, const Wire__Status *status, const worker_load *load)
{
    r->status = *status;
    r->load = r->engine_load = *load;
    mailbox_post(r->orders, &(order){.kind = ORDER_START});
}

void routers_close(routers *r)
{
    if (!r)
        return;
    if (r->discovery) {
        mailbox_post(r->orders, &(order){.kind = ORDER_STOP});
        pthread_join(r->thread, NULL);
    }
    for (router_event event; mailbox_take(r->events, &event);)
        rpc_message_free(event.message);
    for (size_t i = 0; i < r->all.count; i++)
        rpc_link_close(r->all.items[i].link);
    discovery_close(r->discovery);
    vec_free(&r->listed);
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
    if (memcmp(load, &r->engine_load, offsetof(worker_load, timing)) == 0)
        return;
    r->engine_load = *load;
    mailbox_post(r->orders, &(order){.kind = ORDER_REPORT, .load = xmemdup(load, sizeof *load)});
}
