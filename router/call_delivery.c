/* A call's bytes to its client. They are written a slice at a time, and only as fast as they are read, so a
 * large reply neither stalls the loop nor piles up as text. */
#include <inttypes.h>
#include <stdio.h>

#include "base/macros.h"
#include "router/call_state.h"

enum { MAX_KEPT_SCRATCH_BYTES = 4 * REPLY_SLICE_BYTES };

static void name_worker(call *c, const char *header, uint64_t id)
{
    char hex[17];
    snprintf(hex, sizeof hex, "%016" PRIx64, id);
    if (id)
        http_add_header(c->exchange, header, hex);
}

void call_name_workers(call *c, generation_route route)
{
    if (c->named_workers)
        return;
    c->named_workers = true;
    name_worker(c, "x-baton-decode", route.decode);
    name_worker(c, "x-baton-prefill", route.prefill);
}

static bool has_more(const call *c)
{
    return c->reply ? reply_has_more(c->reply) : c->answered_bytes < c->read.answer.length;
}

/* True if it is the last. */
static bool write_slice(call *c, buf *out)
{
    if (c->reply) {
        reply_write(c->reply, out);
        return reply_is_complete(c->reply);
    }
    size_t length = MIN(c->read.answer.length - c->answered_bytes, (size_t)REPLY_SLICE_BYTES);
    buf_append(out, c->read.answer.data + c->answered_bytes, length);
    c->answered_bytes += length;
    return !has_more(c);
}

/* True if it was the last. */
static bool send_slice(call *c)
{
    buf *data = &c->service->scratch;
    buf_truncate(data, 0);
    bool is_last = write_slice(c, data), has_events = c->reply && c->read.request->stream;
    if (!has_events && is_last && !http_stream_started(c->exchange)) {
        http_reply(c->exchange, 200, data);
    } else if (data->length) {
        c->wrote_lately = true;
        (has_events ? http_stream_write : http_stream_json)(c->exchange, data);
        if (is_last)
            http_stream_end(c->exchange);
    }
    if (data->capacity > MAX_KEPT_SCRATCH_BYTES)
        buf_free(data);
    return is_last;
}

void call_deliver(void *context)
{
    call *c = context;
    if (has_more(c) && !http_is_behind(c->exchange) && send_slice(c)) {
        record_status(c->record, 200, NULL);
        call_end(c);
    } else if (has_more(c)) {
        http_await_reader(c->exchange, call_deliver);
    }
}

void call_deliver_error(call *c, const api_error *err)
{
    if (!http_stream_started(c->exchange)) {
        service_refuse(c->exchange, c->endpoint->format, err);
    } else if (!c->reply || reply_is_cut(c->reply)) {
        http_stream_abort(c->exchange);
    } else {
        buf events = {0};
        reply_fail_stream(c->reply, err, &events);
        http_stream_write(c->exchange, &events);
        http_stream_end(c->exchange);
        buf_free(&events);
    }
}

static void keep_alive(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    call *c = context;
    if (!c->wrote_lately && !has_more(c)) {
        if (c->strands[0].generation)
            call_name_workers(c, cluster_route(c->strands[0].generation));
        const char *event = c->endpoint->format->keep_alive;
        buf data = {0};
        buf_append_text(&data, event ? event : ": keep-alive\n\n");
        http_stream_write(c->exchange, &data);
        buf_free(&data);
    }
    c->wrote_lately = false;
}

/* Proxies drop a silent connection, and a long queue or prompt is silent. */
void call_start_keep_alive(call *c)
{
    struct timeval period = {.tv_sec = c->service->options->stream_keep_alive_s};
    c->keep_alive = event_new(c->service->base, -1, EV_PERSIST, keep_alive, c);
    CHECK(c->keep_alive && event_add(c->keep_alive, &period) == 0);
}
