/* A call's choices in the cluster, from getting their places to their last outputs. */
#include <inttypes.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/random.h"
#include "router/call_state.h"

static void cancel(strand *s)
{
    if (s->generation)
        cluster_cancel(cluster_of(s->call), s->generation);
    s->generation = NULL;
}

/* Later, since the cluster's callbacks may not start generations. */
static void pass_places_on(const service *s)
{
    event_active(s->granting, EV_TIMEOUT, 0);
}

void call_cancel_choices(call *c)
{
    for (size_t i = 0; i < c->n_started; i++)
        cancel(&c->strands[i]);
    admission_leave(c->service->admission, &c->ticket);
    pass_places_on(c->service);
}

static void on_output(void *context, const Wire__Output *output, generation_route route)
{
    strand *s = context;
    call *c = s->call;
    if (output->finish != WIRE__FINISH__FINISH_NONE)
        s->generation = NULL;
    call_name_workers(c, route);
    if (!*c->fingerprint)
        snprintf(c->fingerprint, sizeof c->fingerprint, "fp_%s_%08" PRIx32, cluster_weights(cluster_of(c)),
                 route.class_digest);
    size_t index = s - c->strands;
    int64_t now_us = clock_us();
    bool ended = reply_add(c->reply, index, output, NULL);
    record_output(c->record, index, output, route, reply_usage_so_far(c->reply), now_us);
    if (ended) {
        record_finish(c->record, index, reply_cause_of(c->reply, index), now_us);
        cancel(s);
        admission_end_choice(c->service->admission, &c->ticket);
        pass_places_on(c->service);
    }
    if (call_hold_memory(c, &c->error))
        call_deliver(c);
    else
        call_fail(c, &c->error);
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
    call_fail(s->call, &err);
}

static void start_choice(call *c)
{
    const api_request *request = c->read.request;
    size_t i = c->n_started++;
    generation_request wanted = {.prompt = &api_request_prompt(request, i)->tokens,
                                 .images = &api_request_prompt(request, i)->images.placed,
                                 .cell_bytes = images_cell_bytes(c->service->model),
                                 .sampling = api_request_sampling(request, i, c->max_context),
                                 .salt = buf_text(&request->cache_salt),
                                 .salt_length = request->cache_salt.length,
                                 .tenant = c->tenant.id,
                                 .precedence = tenant_precedence(&c->tenant, request->priority),
                                 .priority = request->priority,
                                 .on_output = on_output,
                                 .on_attempt = on_attempt,
                                 .on_failure = on_failure,
                                 .context = &c->strands[i],
                                 .constraint = request->shape.constraint,
                                 .streamed = request->stream,
                                 .more_follow = c->n_started < c->n_strands};
    if (api_request_scores_prompt(request, i))
        wanted.on_prompt_scores = on_prompt_scores;
    c->strands[i].call = c;
    c->strands[i].generation = cluster_generate(cluster_of(c), &wanted, clock_ms());
}

static void start_granted(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    const service *s = context;
    for (const ticket *granted; (granted = admission_next(s->admission));)
        start_choice(granted->owner);
}

void call_generate(call *c)
{
    const api_request *request = c->read.request;
    reply_origin origin = {request, c->service->model->tokenizer, random_id(), time(NULL), c->fingerprint};
    c->reply = reply_create(c->endpoint->format, &origin);
    if (request->stream && c->service->options->stream_keep_alive_s)
        call_start_keep_alive(c);
    record_generating(c->record, request, clock_us());
    c->n_strands = api_request_n_choices(request);
    c->strands = xcalloc(c->n_strands, sizeof *c->strands);
    admission_ask(c->service->admission, &c->ticket, (int)c->n_strands, request->priority);
    start_granted(-1, EV_TIMEOUT, c->service);
}

void calls_open(service *s)
{
    s->admission = admission_create(s->options->max_requests);
    s->granting = evtimer_new(s->base, start_granted, s);
    CHECK(s->granting);
}

void calls_close(service *s)
{
    if (s->granting)
        event_free(s->granting);
    admission_free(s->admission);
}
