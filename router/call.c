#include "router/call.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/random.h"
#include "router/api/reply.h"
#include "router/dialects/dialects.h"

enum {
    MAX_INLINE_BYTES = 4096, /* larger bodies are read off the loop */
    INLINE_SHARE = 10,       /* so are all, as far as reading would take more than 1/10 of the loop's time */
    MAX_KEPT_SCRATCH_BYTES = 1 << 20,
};

typedef struct call call;

/* One choice's place in the cluster. */
typedef struct {
    call *call;
    generation *generation; /* NULL once it has ended */
} strand;

struct call {
    LIST_ENTRY(call) entry;
    service *service;
    http_exchange *exchange;
    tenant *tenant;
    const api_endpoint *endpoint;
    request_record *record;
    uint32_t max_context;

    /* While `reading`, another thread owns these, and ending the call only marks it `abandoned`. */
    bool reading;
    atomic_bool abandoned;
    buf body;
    bool valid;
    api_error error;
    api_reading read;
    image_job *images; /* NULL without any */

    reply *reply;
    strand *strands;
    size_t n_strands;
    bool named_workers;
    char fingerprint[48];     /* from the first output on */
    struct event *keep_alive; /* of a stream */
    bool wrote_lately;
};

static cluster *cluster_of(const call *c)
{
    return control_cluster(c->service->control);
}

static void cancel(strand *s)
{
    if (s->generation)
        cluster_cancel(cluster_of(s->call), s->generation);
    s->generation = NULL;
}

/* The one way out. By now the exchange has been answered, or its client has left. */
static void end(void *context)
{
    call *c = context;
    if (c->reading && !offload_cancel(c->service->offload, c)) {
        c->abandoned = true;
        if (!c->images || !image_job_cancel(c->images))
            return;
    }
    for (size_t i = 0; i < c->n_strands; i++)
        cancel(&c->strands[i]);
    record_end(c->record, clock_us());
    LIST_REMOVE(c, entry);
    c->service->n_calls--;
    c->tenant->n_requests--;
    if (c->keep_alive)
        event_free(c->keep_alive);
    free(c->strands);
    reply_free(c->reply);
    api_reading_free(&c->read);
    image_job_free(c->images);
    buf_free(&c->body);
    free(c);
}

static void fail(call *c, const api_error *err)
{
    record_status(c->record, err->status, err->code);
    if (http_stream_started(c->exchange)) {
        buf events = {0};
        reply_fail_stream(c->reply, err, &events);
        http_stream_write(c->exchange, &events);
        http_stream_end(c->exchange);
        buf_free(&events);
    } else {
        service_refuse(c->exchange, c->endpoint->format, err);
    }
    end(c);
}

static void name_worker(call *c, const char *header, uint64_t id)
{
    char hex[17];
    snprintf(hex, sizeof hex, "%016" PRIx64, id);
    if (id)
        http_add_header(c->exchange, header, hex);
}

/* Headers go out with the first write. */
static void name_workers(call *c, generation_route route)
{
    if (c->named_workers)
        return;
    c->named_workers = true;
    name_worker(c, "x-baton-decode", route.decode);
    name_worker(c, "x-baton-prefill", route.prefill);
}

static void deliver(call *c, const buf *data)
{
    bool complete = reply_is_complete(c->reply);
    if (c->read.request->stream) {
        c->wrote_lately = true;
        http_stream_write(c->exchange, data);
        if (complete)
            http_stream_end(c->exchange);
    } else {
        http_reply(c->exchange, 200, data);
    }
    if (complete) {
        record_status(c->record, 200, NULL);
        end(c);
    }
}

static void on_output(void *context, const Wire__Output *output, generation_route route)
{
    strand *s = context;
    call *c = s->call;
    if (output->finish != WIRE__FINISH__FINISH_NONE)
        s->generation = NULL;
    name_workers(c, route);
    if (!*c->fingerprint)
        snprintf(c->fingerprint, sizeof c->fingerprint, "fp_%s_%08" PRIx32, cluster_weights(cluster_of(c)),
                 route.class_digest);
    buf *data = &c->service->scratch;
    buf_truncate(data, 0);
    size_t index = s - c->strands;
    int64_t now_us = clock_us();
    bool ended = reply_add(c->reply, index, output, data);
    record_output(c->record, index, output, route, reply_usage_so_far(c->reply), now_us);
    if (ended) {
        record_finish(c->record, index, reply_cause_of(c->reply, index), now_us);
        cancel(s);
    }
    if (data->length)
        deliver(c, data);
    if (data->capacity > MAX_KEPT_SCRATCH_BYTES)
        buf_free(data);
}

static void on_prompt_scores(void *context, const Wire__PromptScores *scores)
{
    strand *s = context;
    reply_add_prompt_scores(s->call->reply, s - s->call->strands, scores);
}

static void on_attempt(void *context, const attempt_event *event)
{
    strand *s = context;
    record_attempt(s->call->record, s - s->call->strands, event, clock_us());
}

static void on_failure(void *context, generation_failure kind, const char *message)
{
    strand *s = context;
    s->generation = NULL;
    api_error err;
    if (kind == GENERATION_REFUSED)
        api_error_set(&err, 400, "refused_by_worker", "", "%s", message);
    else
        api_error_set(&err, 503, "no_worker", "", "%s", message);
    fail(s->call, &err);
}

static void keep_alive(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    call *c = context;
    if (!c->wrote_lately) {
        if (c->strands[0].generation)
            name_workers(c, cluster_route(c->strands[0].generation));
        const char *event = c->endpoint->format->keep_alive;
        buf data = {0};
        buf_append_text(&data, event ? event : ": keep-alive\n\n");
        http_stream_write(c->exchange, &data);
        buf_free(&data);
    }
    c->wrote_lately = false;
}

/* Proxies drop a silent connection, and a long queue or prompt is silent. */
static void start_keep_alive(call *c)
{
    struct timeval period = {.tv_sec = c->service->options->stream_keep_alive_s};
    c->keep_alive = event_new(c->service->base, -1, EV_PERSIST, keep_alive, c);
    CHECK(c->keep_alive && event_add(c->keep_alive, &period) == 0);
}

static void generate(call *c, uint32_t max_context)
{
    const api_request *request = c->read.request;
    reply_origin origin = {request, c->service->model->tokenizer, random_id(), time(NULL), c->fingerprint};
    c->reply = reply_create(c->endpoint->format, &origin);
    if (request->stream && c->service->options->stream_keep_alive_s)
        start_keep_alive(c);
    record_generating(c->record, request, clock_us());
    c->n_strands = api_request_n_choices(request);
    c->strands = xcalloc(c->n_strands, sizeof *c->strands);
    for (size_t i = 0; i < c->n_strands; i++) {
        generation_request wanted = {.prompt = &api_request_prompt(request, i)->tokens,
                                     .images = &api_request_prompt(request, i)->images.placed,
                                     .cell_bytes = images_cell_bytes(c->service->model),
                                     .sampling = api_request_sampling(request, i, max_context),
                                     .salt = buf_text(&request->cache_salt),
                                     .salt_length = request->cache_salt.length,
                                     .priority = request->priority,
                                     .on_output = on_output,
                                     .on_attempt = on_attempt,
                                     .on_failure = on_failure,
                                     .context = &c->strands[i],
                                     .constraint = request->shape.constraint};
        if (api_request_scores_prompt(request, i))
            wanted.on_prompt_scores = on_prompt_scores;
        c->strands[i].call = c;
        c->strands[i].generation = cluster_generate(cluster_of(c), &wanted, clock_ms());
    }
}

static void read_body(void *context)
{
    call *c = context;
    c->valid = !c->abandoned && api_endpoint_read(c->endpoint, c->service->model, &c->body, c->max_context,
                                                  &c->read, &c->error);
    buf_free(&c->body);
    if (c->read.request)
        tenant_confine_salt(c->tenant, &c->read.request->cache_salt);
}

static void proceed(void *context, bool valid)
{
    call *c = context;
    c->reading = false;
    uint32_t max_context = service_max_context(c->service);
    if (c->read.request && c->endpoint->translate)
        dialect_loosen_limit(c->read.request, max_context);
    if (c->abandoned) {
        end(c);
    } else if (!valid || (c->read.request && !api_request_fits(c->read.request, max_context, &c->error))) {
        fail(c, &c->error);
    } else if (!c->read.request) {
        http_reply(c->exchange, 200, &c->read.answer);
        record_status(c->record, 200, NULL);
        end(c);
    } else if (!cluster_may_serve(cluster_of(c))) {
        fail(c, &NO_WORKER);
    } else {
        generate(c, max_context);
    }
}

static void after_reading(void *context)
{
    call *c = context;
    if (!c->valid || c->abandoned || !api_reading_prompt(&c->read)->images.sources.count) {
        proceed(c, c->valid);
        return;
    }
    image_order order = {c->endpoint, &c->read, c->max_context, &c->error, proceed, c};
    if (!(c->images = image_job_start(c->service->images, &order)))
        proceed(c, false);
}

/* Reading on the loop saves two hops between threads, but in a burst it would hold up streams and probes. */
static void start_reading(call *c)
{
    service *s = c->service;
    int64_t begin_us = clock_us();
    if (c->body.length > MAX_INLINE_BYTES || begin_us < s->inline_after_us) {
        offload_run(s->offload, c->body.length, read_body, after_reading, c);
        return;
    }
    read_body(c);
    after_reading(c);
    s->inline_after_us = begin_us + (clock_us() - begin_us) * INLINE_SHARE;
}

bool call_has_room(const service *s, const tenant *t, api_error *err)
{
    if (s->draining) {
        *err = SHUTTING_DOWN;
        return false;
    }
    if (t->max_requests && t->n_requests >= t->max_requests)
        return API_FAIL(err, 429, "too_many_requests", "",
                        "this API key is at its limit of %d requests at once", t->max_requests);
    if (s->n_calls >= s->options->max_requests)
        return API_FAIL(err, 429, "too_many_requests", "",
                        "the router is at its limit of %d requests at once", s->options->max_requests);
    return true;
}

void call_start(service *s, http_exchange *x, tenant *t, const api_endpoint *endpoint, request_record *record)
{
    api_error err;
    if (!call_has_room(s, t, &err)) {
        record_refusal(record, &err, clock_us());
        service_refuse(x, endpoint->format, &err);
        return;
    }
    call *c = xcalloc(1, sizeof *c);
    c->service = s;
    c->exchange = x;
    c->tenant = t;
    c->endpoint = endpoint;
    c->record = record;
    c->max_context = service_max_context(s);
    c->reading = true;
    LIST_INSERT_HEAD(&s->calls, c, entry);
    s->n_calls++;
    t->n_requests++;
    c->body = http_take_body(x);
    http_on_leave(x, end, c);
    start_reading(c);
}

void call_fail_all(service *s, const api_error *err)
{
    for (call *c = LIST_FIRST(&s->calls), *next; c; c = next) {
        next = LIST_NEXT(c, entry);
        if (!c->abandoned)
            fail(c, err);
    }
}
