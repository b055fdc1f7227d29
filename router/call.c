#include "base/clock.h"
#include "router/api/budget.h"
#include "router/call_state.h"

enum {
    MAX_INLINE_BYTES = 4096,      /* larger bodies are read off the loop */
    MAX_INLINE_WORK_NS = 5000000, /* so are those that turn out to take longer */
    INLINE_SHARE = 10, /* and all, as far as reading would take more than 1/10 of the loop's time */
};

/* The one way out. */
void call_end(void *context)
{
    call *c = context;
    if (c->reading && !offload_cancel(c->service->offload, c)) {
        c->abandoned = true;
        if (!c->images || !image_job_cancel(c->images))
            return;
    }
    call_cancel_choices(c);
    record_end(c->record, clock_us());
    LIST_REMOVE(c, entry);
    c->service->n_calls--;
    if (c->keep_alive)
        event_free(c->keep_alive);
    free(c->strands);
    reply_free(c->reply);
    api_reading_free(&c->read);
    image_job_free(c->images);
    buf_free(&c->body);
    free(c);
}

void call_fail(call *c, const api_error *err)
{
    record_status(c->record, err->status, err->code);
    call_deliver_error(c, err);
    call_end(c);
}

/* Only what is over an even share is refused, so that ordinary requests never pay for costly ones. */
bool call_hold_memory(call *c, api_error *err)
{
    const options *o = c->service->options;
    size_t read_bytes = c->read.request ? c->read.request->held_bytes : c->read.answer.length;
    size_t reply_bytes = c->reply ? reply_untold_bytes(c->reply) : 0;
    size_t share = ((size_t)o->max_buffered_mib << 20) / (size_t)o->max_requests;
    if (!budget_check_reply(reply_bytes, err))
        return false;
    return http_hold(c->exchange, read_bytes + reply_bytes) ||
           (c->reply ? reply_bytes : read_bytes) <= share ||
           API_FAIL(err, 503, "overloaded", "",
                    "the memory of open requests is at its limit of %d MiB, or at this key's part of it",
                    o->max_buffered_mib);
}

/* False if it went over. */
static bool read_within(call *c, allowance allowed)
{
    allowance_use(&allowed);
    c->valid =
        api_endpoint_read(c->endpoint, c->service->model, &c->body, c->max_context, &c->read, &c->error);
    allowance_use(NULL);
    if (!budget_check_reading(&allowed, &c->error)) {
        c->valid = false;
        api_reading_free(&c->read);
        return false;
    }
    buf_free(&c->body);
    if (c->read.request)
        tenant_confine_salt(&c->tenant, &c->read.request->cache_salt);
    return true;
}

static void read_body(void *context)
{
    call *c = context;
    read_within(c, budget_for_reading(&c->abandoned));
}

static void proceed(void *context, bool valid)
{
    call *c = context;
    c->reading = false;
    c->max_context = service_max_context(c->service);
    if (c->read.request)
        api_request_loosen_limit(c->read.request, c->max_context);
    if (c->abandoned)
        call_end(c);
    else if (!valid || (c->read.request && !api_request_fits(c->read.request, c->max_context, &c->error)) ||
             !call_hold_memory(c, &c->error))
        call_fail(c, &c->error);
    else if (!c->read.request)
        call_deliver(c);
    else if (!cluster_may_serve(cluster_of(c)))
        call_fail(c, &NO_WORKER);
    else
        call_generate(c);
}

static void after_reading(void *context)
{
    call *c = context;
    if (!c->valid || c->abandoned || !api_reading_prompt(&c->read)->images.sources.count) {
        proceed(c, c->valid);
        return;
    }
    image_order order = {c->endpoint, &c->read, c->max_context,          &c->error,
                         proceed,     c,        tenant_owner(&c->tenant)};
    if (!(c->images = image_job_start(c->service->images, &order)))
        proceed(c, false);
}

/* Reading on the loop saves two hops between threads, but in a burst it would hold up streams and probes. */
static void start_reading(call *c)
{
    service *s = c->service;
    int64_t begin_us = clock_us();
    bool is_read = false;
    if (c->body.length <= MAX_INLINE_BYTES && begin_us >= s->inline_after_us) {
        is_read = read_within(c, (allowance){.bytes = BUDGET_BYTES, .work_ns = MAX_INLINE_WORK_NS});
        if (is_read)
            after_reading(c);
        s->inline_after_us = begin_us + (clock_us() - begin_us) * INLINE_SHARE;
    }
    if (!is_read)
        offload_run(s->offload, c->tenant.id, c->body.length, read_body, after_reading, c);
}

bool call_has_room(const service *s, const tenant *t, api_error *err)
{
    if (s->draining) {
        *err = SHUTTING_DOWN;
        return false;
    }
    return admission_has_room(s->admission, t, err);
}

void call_start(service *s, http_exchange *x, const tenant *t, const api_endpoint *endpoint,
                request_record *record)
{
    call *c = xcalloc(1, sizeof *c);
    c->service = s;
    c->exchange = x;
    c->tenant = *t;
    c->ticket.owner = c;
    c->endpoint = endpoint;
    c->record = record;
    c->max_context = service_max_context(s);
    c->reading = true;
    LIST_INSERT_HEAD(&s->calls, c, entry);
    s->n_calls++;
    admission_enter(s->admission, &c->ticket, t);
    c->body = http_take_body(x);
    http_on_leave(x, call_end, c);
    start_reading(c);
}

void call_fail_all(service *s, const api_error *err)
{
    for (call *c = LIST_FIRST(&s->calls), *next; c; c = next) {
        next = LIST_NEXT(c, entry);
        if (!c->abandoned)
            call_fail(c, err);
    }
}
