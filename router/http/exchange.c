/* What a handler reads of a request, and how its reply is written. */
#include <stdio.h>

#include "base/macros.h"
#include "router/http/connection.h"

const char *http_method(const http_exchange *x)
{
    return x->request.head.method ? x->request.head.method : "";
}

const char *http_path(const http_exchange *x)
{
    return x->request.head.path ? x->request.head.path : "";
}

const char *http_header(const http_exchange *x, const char *name)
{
    return http_head_field(&x->request.head, name);
}

bool http_body_is_worth_sparing(const http_exchange *x)
{
    const http_head *head = &x->request.head;
    return head->expects_continue || head->chunked || head->body_bytes > HTTP_SMALL_BODY_BYTES;
}

void http_set_id(http_exchange *x, const char *id)
{
    snprintf(x->request.id, sizeof x->request.id, "%s", id);
}

const char *http_id(const http_exchange *x)
{
    return x->request.id;
}

buf http_take_body(http_exchange *x)
{
    buf body = x->request.body;
    x->request.body = (buf){0};
    return body;
}

bool http_hold(http_exchange *x, size_t n_bytes)
{
    request_state *r = &x->request;
    return quota_hold(&x->server->memory, r->owner, &r->buffered_bytes, r->body_bytes + n_bytes);
}

void http_on_leave(http_exchange *x, void (*left)(void *context), void *context)
{
    x->request.left = left;
    x->request.context = context;
}

void http_add_header(http_exchange *x, const char *name, const char *value)
{
    CHECK(!strpbrk(value, "\r\n"));
    buf_format(&x->request.reply_headers, "%s: %s\r\n", name, value);
}

bool http_has_added_headers(const http_exchange *x)
{
    return x->request.reply_headers.length;
}

static const char *reason_of(int status)
{
    static const struct {
        int status;
        const char *reason;
    } REASONS[] = {{200, "OK"},
                   {204, "No Content"},
                   {400, "Bad Request"},
                   {401, "Unauthorized"},
                   {403, "Forbidden"},
                   {404, "Not Found"},
                   {405, "Method Not Allowed"},
                   {408, "Request Timeout"},
                   {413, "Content Too Large"},
                   {415, "Unsupported Media Type"},
                   {429, "Too Many Requests"},
                   {431, "Request Header Fields Too Large"},
                   {503, "Service Unavailable"}};
    for (size_t i = 0; i < COUNT_OF(REASONS); i++)
        if (REASONS[i].status == status)
            return REASONS[i].reason;
    return "Error";
}

static void put(http_exchange *x, const char *data, size_t length)
{
    CHECK(bufferevent_write(x->socket, data, length) == 0);
}

static void put_head(http_exchange *x, int status)
{
    request_state *r = &x->request;
    CHECK(x->phase == ANSWERING && !r->streaming);
    r->closing = r->closing || !r->fully_read || !r->head.keep_alive || !x->server->keep_alive;
    if (r->closing || r->head.is_old)
        http_add_header(x, "Connection", r->closing ? "close" : "keep-alive");
    char date[40];
    evutil_date_rfc1123(date, sizeof date, NULL);
    CHECK(evbuffer_add_printf(bufferevent_get_output(x->socket), "HTTP/1.1 %d %s\r\nDate: %s\r\n%s\r\n",
                              status, reason_of(status), date, buf_text(&r->reply_headers)) > 0);
}

void http_reply_as(http_exchange *x, int status, const char *content_type, const buf *body)
{
    x->request.left = NULL;
    if (status != 204) {
        http_add_header(x, "Content-Type", content_type);
        buf_format(&x->request.reply_headers, "Content-Length: %zu\r\n", body->length);
    }
    put_head(x, status);
    if (status != 204 && strcmp(http_method(x), "HEAD") != 0)
        put(x, buf_text(body), body->length);
    connection_flush(x);
}

void http_reply(http_exchange *x, int status, const buf *body)
{
    http_reply_as(x, status, "application/json", body);
}

static void start_stream(http_exchange *x, const char *content_type)
{
    http_add_header(x, "Content-Type", content_type);
    http_add_header(x, "Cache-Control", "no-cache");
    http_add_header(x, "X-Accel-Buffering", "no");
    if (x->request.head.is_old)
        x->request.closing = true; /* HTTP/1.0 has no chunks: only closing can end the stream. */
    else
        http_add_header(x, "Transfer-Encoding", "chunked");
    put_head(x, 200);
    x->request.streaming = true;
}

static void write_part(http_exchange *x, const char *content_type, const buf *part)
{
    if (!x->request.streaming)
        start_stream(x, content_type);
    if (!part->length)
        return;
    if (x->request.head.is_old) {
        put(x, part->data, part->length);
    } else {
        char size[24];
        put(x, size, snprintf(size, sizeof size, "%zx\r\n", part->length));
        put(x, part->data, part->length);
        put(x, "\r\n", 2);
    }
}

void http_stream_write(http_exchange *x, const buf *events)
{
    write_part(x, "text/event-stream", events);
}

void http_stream_json(http_exchange *x, const buf *part)
{
    write_part(x, "application/json", part);
}

bool http_is_behind(const http_exchange *x)
{
    return x->request.caught_up ||
           evbuffer_get_length(bufferevent_get_output(x->socket)) >= HTTP_AMPLE_OUTPUT_BYTES;
}

bool http_stream_started(const http_exchange *x)
{
    return x->request.streaming;
}

void http_stream_end(http_exchange *x)
{
    static const char LAST_CHUNK[] = "0\r\n\r\n";
    CHECK(x->request.streaming);
    x->request.left = NULL;
    if (!x->request.head.is_old)
        put(x, LAST_CHUNK, strlen(LAST_CHUNK));
    connection_flush(x);
}
