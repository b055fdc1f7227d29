#include "router/router.h"

#include <signal.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/macros.h"
#include "base/random.h"
#include "router/call.h"
#include "router/routes.h"

/* Together within the 30 s that Kubernetes gives a pod by default. */
enum { DRAIN_MS = 25000, FLUSH_MS = 1000 };

static const struct timeval DRAIN_POLL = {.tv_usec = 20000};
static const int STOP_SIGNALS[] = {SIGTERM, SIGINT};

struct router {
    struct event_base *base;
    service service;
    http_server *http;
    struct event *signals[COUNT_OF(STOP_SIGNALS)], *drain_timer;
    int64_t drain_started_ms;
    bool interrupted;
};

static void check_drained(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    router *r = context;
    int64_t waited_ms = clock_ms() - r->drain_started_ms;
    if (waited_ms >= DRAIN_MS)
        call_fail_all(&r->service, &SHUTTING_DOWN);
    if (http_server_is_idle(r->http) || waited_ms >= DRAIN_MS + FLUSH_MS)
        event_base_loopbreak(r->base);
}

static void on_signal(evutil_socket_t number, short what, void *context)
{
    (void)number, (void)what;
    router *r = context;
    if (r->service.draining) {
        r->interrupted = true;
        event_base_loopbreak(r->base);
        return;
    }
    log_info("stopping, with %d requests to finish", r->service.n_calls);
    r->service.draining = true;
    r->drain_started_ms = clock_ms();
    http_server_stop_keep_alive(r->http);
    event_add(r->drain_timer, &DRAIN_POLL);
}

static void log_libevent(int severity, const char *message)
{
    log_line(severity >= EVENT_LOG_WARN ? "warn" : "info", "libevent: %s", message);
}

static void prepare_process(void)
{
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
    signal(SIGPIPE, SIG_IGN);
    json_object_seed(0);
    event_set_log_callback(log_libevent);
}

static void create_loop(router *r)
{
    r->base = event_base_new();
    CHECK(r->base);
    for (size_t i = 0; i < COUNT_OF(STOP_SIGNALS); i++) {
        r->signals[i] = evsignal_new(r->base, STOP_SIGNALS[i], on_signal, r);
        CHECK(r->signals[i] && event_add(r->signals[i], NULL) == 0);
    }
    r->drain_timer = event_new(r->base, -1, EV_PERSIST, check_drained, r);
    CHECK(r->drain_timer);
}

static bool start(router *r, const options *o, error *err)
{
    service *s = &r->service;
    served_model_settings settings = {.model = o->model,
                                      .names = o->served_model_name,
                                      .template_path = o->chat_template,
                                      .tool_format = o->tool_format,
                                      .allow_control_tokens = o->allow_control_tokens};
    s->base = r->base;
    if (!(s->model = served_model_load(&settings, err)) ||
        !(r->http = http_server_open(r->base, o->host, o->port, routes_handle, s, err)))
        return false;
    cluster_config config = {
        .model = s->model->description, .split = o->split, .placement = o->placement, .seed = random_id()};
    if (!(s->control = control_open(r->base, o->control_host, o->control_port, &config, err)))
        return false;
    s->offload = offload_create(r->base);
    log_info("serving %s on port %d of %s; workers dial %s", s->model->names.items[0],
             http_server_port(r->http), o->host, control_address(s->control));
    return true;
}

router *router_open(const options *o, error *err)
{
    prepare_process();
    router *r = xcalloc(1, sizeof *r);
    r->service.options = o;
    r->service.started_s = time(NULL);
    create_loop(r);
    if (start(r, o, err))
        return r;
    router_close(r);
    return NULL;
}

bool router_run(router *r)
{
    CHECK(event_base_dispatch(r->base) == 0);
    return !r->interrupted;
}

void router_close(router *r)
{
    if (!r)
        return;
    service *s = &r->service;
    call_fail_all(s, &SHUTTING_DOWN);
    http_server_close(r->http);
    offload_free(s->offload);
    control_close(s->control);
    served_model_free(s->model);
    buf_free(&s->scratch);
    event_free(r->drain_timer);
    for (size_t i = 0; i < COUNT_OF(STOP_SIGNALS); i++)
        event_free(r->signals[i]);
    event_base_free(r->base);
    free(r);
}
