#include "worker/discovery.h"

#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/log.h"
#include "base/mailbox.h"
#include "worker/load.h"

enum { LOOK_INTERVAL_MS = 2000 };

typedef struct {
    char host[NET_HOST_SIZE];
    int port;
    error trouble; /* the last that was logged */
} target;

struct discovery {
    net_address inbox;
    mailbox *news; /* of route_vec */
    int stop_fd, looked_fd;
    pthread_t thread;
    pthread_mutex_t lock;
    bool looking, abandoned; /* under the lock */
    net_address advertised;  /* for the first router at the first look; written before `looked_fd` */

    /* The thread's. */
    VEC(target) routers;
    target own; /* its host is empty if nothing is advertised */
    route_vec known;
};

/* One pass over all targets. */
typedef struct {
    route_vec routes;
    net_address first_own;
    bool may_change;
} survey;

bool routes_hold(const route_vec *routes, const route *wanted)
{
    for (size_t i = 0; i < routes->count; i++)
        if (memcmp(&routes->items[i], wanted, sizeof *wanted) == 0)
            return true;
    return false;
}

/* Keeping to the inbox's family also keeps a router with both kinds of address from being dialled twice. */
static bool look_up(const discovery *d, const target *t, survey *s, net_address_vec *out, error *err)
{
    net_address numeric;
    if (net_parse(t->host, t->port, &numeric)) {
        vec_push(out, numeric);
        return true;
    }
    s->may_change = true;
    return net_resolve(t->host, t->port, d->inbox.any.sa_family, out, err);
}

static void note_outcome(target *t, const char *flag, const error *trouble, survey *s)
{
    if (*trouble->message && strcmp(trouble->message, t->trouble.message) != 0)
        log_warn("%s: %s; still trying", flag, trouble->message);
    else if (!*trouble->message && *t->trouble.message)
        log_info("%s: found %s", flag, t->host);
    s->may_change |= *trouble->message != '\0';
    t->trouble = *trouble;
}

static bool find_advertised(discovery *d, survey *s, net_address *out)
{
    *out = d->inbox;
    if (!*d->own.host)
        return true;
    net_address_vec found = {0};
    error trouble = {0};
    bool ok = look_up(d, &d->own, s, &found, &trouble);
    if (ok)
        *out = found.items[0];
    note_outcome(&d->own, "--advertise-host", &trouble, s);
    vec_free(&found);
    return ok;
}

static bool find_source(const net_address *wildcard, const net_address *router, net_address *out, error *err)
{
    if (wildcard->any.sa_family == AF_INET && router->any.sa_family == AF_INET6)
        return FAIL(err, "a router on IPv6 needs --control-host :: or an --advertise-host");
    if (!net_source_for(router, out, err))
        return false;
    net_set_port(out, net_port(wildcard));
    return true;
}

static void add_route(survey *s, const net_address *router, const net_address *advertised, error *trouble)
{
    net_address own = *advertised;
    if (net_is_wildcard(advertised) && !find_source(advertised, router, &own, trouble))
        return;
    char text[NET_TEXT_SIZE];
    route next = {0};
    snprintf(next.router, sizeof next.router, "%s", net_format(router, text));
    snprintf(next.own, sizeof next.own, "%s", net_format(&own, text));
    if (routes_hold(&s->routes, &next))
        return;
    if (!s->routes.count)
        s->first_own = own;
    if (s->routes.count < MAX_ROUTERS)
        vec_push(&s->routes, next);
    else
        error_set(trouble, "there are more than the %d routers that a worker can serve", MAX_ROUTERS);
}

static int compare_addresses(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(net_address));
}

static survey look(discovery *d)
{
    survey s = {0};
    net_address advertised;
    bool reachable = find_advertised(d, &s, &advertised);
    s.first_own = advertised;
    for (size_t i = 0; reachable && i < d->routers.count; i++) {
        net_address_vec found = {0};
        error trouble = {0};
        /* Name servers shuffle their answers. */
        if (look_up(d, &d->routers.items[i], &s, &found, &trouble))
            qsort(found.items, found.count, sizeof *found.items, compare_addresses);
        for (size_t j = 0; j < found.count; j++)
            add_route(&s, &found.items[j], &advertised, &trouble);
        note_outcome(&d->routers.items[i], "--router", &trouble, &s);
        vec_free(&found);
    }
    return s;
}

/* Takes `routes`. */
static void publish(discovery *d, route_vec routes)
{
    bool same = routes.count == d->known.count;
    for (size_t i = 0; same && i < routes.count; i++)
        same = routes_hold(&d->known, &routes.items[i]);
    if (same) {
        vec_free(&routes);
        return;
    }
    d->known.count = 0;
    vec_append(&d->known, routes.items, routes.count);
    mailbox_post(d->news, &routes);
}

static void discovery_free(discovery *d)
{
    discovery_take(d, &d->known);
    vec_free(&d->known);
    vec_free(&d->routers);
    mailbox_free(d->news);
    close(d->stop_fd);
    close(d->looked_fd);
    pthread_mutex_destroy(&d->lock);
    free(d);
}

/* Returns whether the owner has left, and the freeing to this thread. */
static bool set_looking(discovery *d, bool looking)
{
    pthread_mutex_lock(&d->lock);
    d->looking = looking;
    bool abandoned = d->abandoned;
    pthread_mutex_unlock(&d->lock);
    return abandoned;
}

static void *keep_looking(void *argument)
{
    discovery *d = argument;
    pthread_setname_np(pthread_self(), "discovery");
    for (bool first = true;; first = false) {
        set_looking(d, true);
        survey s = look(d);
        publish(d, s.routes);
        if (first) {
            pthread_mutex_lock(&d->lock);
            d->advertised = s.first_own;
            pthread_mutex_unlock(&d->lock);
            eventfd_write(d->looked_fd, 1);
        }
        if (set_looking(d, false)) {
            discovery_free(d);
            return NULL;
        }
        if (!s.may_change || poll(&(struct pollfd){d->stop_fd, POLLIN, 0}, 1, LOOK_INTERVAL_MS) > 0)
            return NULL;
    }
}

static bool read_routers(discovery *d, const char *list, error *err)
{
    char *copy = xstrdup(list), *rest = copy;
    bool ok = true;
    for (const char *item; ok && (item = strsep(&rest, ","));) {
        vec_push(&d->routers, (target){0});
        target *t = &d->routers.items[d->routers.count - 1];
        ok = net_split(item, t->host, &t->port, err) &&
             (d->routers.count <= MAX_ROUTERS || FAIL(err, "it names more than %d routers", MAX_ROUTERS));
    }
    if (!ok)
        error_prefix(err, "--router");
    free(copy);
    return ok;
}

static bool read_advertised(discovery *d, const char *host, error *err)
{
    char *joined = net_join(host, net_port(&d->inbox));
    bool ok = net_split(joined, d->own.host, &d->own.port, err) ||
              FAIL(err, "--advertise-host: expected a name or an address, without a port, not \"%s\"", host);
    free(joined);
    return ok;
}

discovery *discovery_open(const char *routers, const net_address *inbox, const char *advertise_host,
                          error *err)
{
    discovery *d = xmalloc(sizeof *d);
    *d = (discovery){.inbox = *inbox,
                     .news = mailbox_create(sizeof(route_vec)),
                     .stop_fd = eventfd(0, EFD_CLOEXEC),
                     .looked_fd = eventfd(0, EFD_CLOEXEC),
                     .lock = PTHREAD_MUTEX_INITIALIZER};
    CHECK(d->stop_fd >= 0 && d->looked_fd >= 0);
    if (!read_routers(d, routers, err) || (advertise_host && !read_advertised(d, advertise_host, err))) {
        discovery_free(d);
        return NULL;
    }
    CHECK(pthread_create(&d->thread, NULL, keep_looking, d) == 0);
    return d;
}

/* A look-up cannot be interrupted, and a dead name server would hold the worker's exit for many seconds. */
void discovery_close(discovery *d)
{
    if (!d)
        return;
    pthread_t thread = d->thread;
    eventfd_write(d->stop_fd, 1);
    pthread_mutex_lock(&d->lock);
    bool abandoned = d->abandoned = d->looking;
    pthread_mutex_unlock(&d->lock);
    if (abandoned) {
        pthread_detach(thread);
    } else {
        pthread_join(thread, NULL);
        discovery_free(d);
    }
}

net_address discovery_kv_address(discovery *d)
{
    if (!net_is_wildcard(&d->inbox))
        return d->inbox;
    while (poll(&(struct pollfd){d->looked_fd, POLLIN, 0}, 1, -1) != 1) {
    }
    pthread_mutex_lock(&d->lock);
    net_address advertised = d->advertised;
    pthread_mutex_unlock(&d->lock);
    /* A router on this machine says nothing of where the other workers are. */
    char *interface = net_is_loopback(&advertised) ? NULL : net_interface_of(&advertised);
    net_address chosen = interface ? advertised : d->inbox;
    free(interface);
    return chosen;
}

int discovery_fd(const discovery *d)
{
    return mailbox_fd(d->news);
}

bool discovery_take(discovery *d, route_vec *routes)
{
    bool changed = false;
    for (route_vec newer; mailbox_take(d->news, &newer); changed = true) {
        vec_free(routes);
        *routes = newer;
    }
    return changed;
}
