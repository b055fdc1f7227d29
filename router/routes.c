#include "router/routes.h"

#include <event2/http.h>
#include <strings.h>

#include "base/clock.h"
#include "base/macros.h"
#include "router/access/headers.h"
#include "router/call.h"
#include "router/dialects/dialects.h"
#include "router/page/page.h"
#include "router/status.h"

static const char MODEL_PATH[] = "/v1/models/";

static bool is_operator(const service *s, const http_exchange *x)
{
    const tenant *t = access_authenticate(s->keys, x);
    return t && t->is_operator;
}

static bool get_health(service *s, const http_exchange *x, buf *out, api_error *err)
{
    (void)s, (void)x, (void)err;
    buf_append_text(out, "{\"status\":\"alive\"}");
    return true;
}

static bool get_ready(service *s, const http_exchange *x, buf *out, api_error *err)
{
    (void)x;
    control_refresh(s->control);
    if (s->draining || !cluster_is_ready(control_cluster(s->control))) {
        *err = s->draining ? SHUTTING_DOWN : NO_WORKER;
        return false;
    }
    buf_append_text(out, "{\"status\":\"ready\"}");
    return true;
}

static bool get_cluster(service *s, const http_exchange *x, buf *out, api_error *err)
{
    (void)err;
    control_refresh(s->control);
    status_write_cluster(s, is_operator(s, x), out);
    return true;
}

static bool get_metrics(service *s, const http_exchange *x, buf *out, api_error *err)
{
    (void)err;
    control_refresh(s->control);
    metrics_write_prometheus(s->metrics, control_cluster(s->control), http_server_load(s->http),
                             is_operator(s, x), out);
    return true;
}

static bool get_activity(service *s, const http_exchange *x, buf *out, api_error *err)
{
    (void)err;
    metrics_write_activity(s->metrics, control_cluster(s->control), access_authenticate(s->keys, x),
                           clock_us(), out);
    return true;
}

static bool get_version(service *s, const http_exchange *x, buf *out, api_error *err)
{
    (void)s, (void)x, (void)err;
    buf_format(out, "{\"version\":\"%s\"}", BATON_VERSION);
    return true;
}

static bool get_tokenizer_info(service *s, const http_exchange *x, buf *out, api_error *err)
{
    (void)x, (void)err;
    buf_append_text(out, s->model->tokenizer_info);
    return true;
}

static bool get_models(service *s, const http_exchange *x, buf *out, api_error *err)
{
    (void)x, (void)err;
    status_write_models(s, out);
    return true;
}

static bool get_model(service *s, const http_exchange *x, buf *out, api_error *err)
{
    char *name = evhttp_uridecode(http_path(x) + strlen(MODEL_PATH), false, NULL);
    CHECK(name);
    bool known = served_model_has_name(s->model, name, err);
    if (known)
        status_write_model(s, name, out);
    free(name);
    return known;
}

typedef struct {
    const char *path; /* with a closing slash, a prefix */
    bool (*get)(service *s, const http_exchange *x, buf *out, api_error *err); /* NULL for a POST route */
    const char *content_type; /* of what `get` writes, unless that is JSON */
    const api_endpoint *call;
    const api_error *refusal; /* of a route that is not served, whatever the method */
    bool needs_no_key;
} route;

static const api_error NOT_STORED = {404, "not_stored", "", {"stored responses are not supported"}};

static const route ROUTES[] = {
    {"/v1/chat/completions", .call = &CHAT_ENDPOINT},
    {"/v1/completions", .call = &TEXT_ENDPOINT},
    {"/v1/messages", .call = &MESSAGES_ENDPOINT},
    {"/v1/messages/count_tokens", .call = &MESSAGES_COUNT_ENDPOINT},
    {"/v1/responses", .call = &RESPONSES_ENDPOINT},
    {"/v1/responses/input_tokens", .call = &RESPONSES_COUNT_ENDPOINT},
    {"/v1/responses/", .refusal = &NOT_STORED},
    {"/tokenize", .call = &TOKENIZE_ENDPOINT},
    {"/detokenize", .call = &DETOKENIZE_ENDPOINT},
    {"/v1/models", .get = get_models},
    {MODEL_PATH, .get = get_model},
    {"/tokenizer_info", .get = get_tokenizer_info},
    {"/version", .get = get_version},
    {"/cluster", .get = get_cluster},
    {"/activity", .get = get_activity},
    {"/metrics", .get = get_metrics, .content_type = PROMETHEUS_CONTENT_TYPE, .needs_no_key = true},
    {"/health", .get = get_health, .needs_no_key = true},
    {"/ready", .get = get_ready, .needs_no_key = true},
};

static const route *find_route(const char *path)
{
    for (const route *r = ROUTES; r < ROUTES + COUNT_OF(ROUTES); r++) {
        size_t length = strlen(r->path);
        if (!strncmp(path, r->path, length) && (!path[length] || r->path[length - 1] == '/'))
            return r;
    }
    return NULL;
}

static request_record *begin_record(const service *s, const http_exchange *x, const route *r, const tenant *t)
{
    return record_begin(s->metrics, http_id(x), r->path, t, clock_us());
}

static void refuse(const service *s, http_exchange *x, const api_error *err)
{
    const route *r = find_route(http_path(x));
    if (r && r->call)
        record_refusal(begin_record(s, x, r, access_authenticate(s->keys, x)), err, clock_us());
    const reply_format *usual = http_header(x, "anthropic-version") ? &ANTHROPIC_FORMAT : &OPENAI_FORMAT;
    service_refuse(x, r && r->call ? r->call->format : usual, err);
}

static void add_common_headers(const service *s, http_exchange *x)
{
    access_add_request_id(x);
    cors_add_headers(s->options->cors_origins, x);
}

static bool is_allowed_method(const route *r, const char *method)
{
    return r->call ? !strcmp(method, "POST") : !strcmp(method, "GET") || !strcmp(method, "HEAD");
}

/* `t` is NULL if the request bears no valid key. */
static bool may_use(http_exchange *x, const route *r, const tenant *t, api_error *err)
{
    if (!t && !(r && r->needs_no_key)) {
        http_add_header(x, "WWW-Authenticate", "Bearer");
        return API_FAIL(err, 401, "invalid_api_key", "", "the API key is missing or wrong");
    }
    if (!r)
        return API_FAIL(err, 404, "unknown_route", "", "there is no route %.200s", http_path(x));
    if (r->refusal) {
        *err = *r->refusal;
        return false;
    }
    if (!is_allowed_method(r, http_method(x))) {
        const char *allowed = r->call ? "POST" : "GET, HEAD";
        http_add_header(x, "Allow", allowed);
        return API_FAIL(err, 405, "method_not_allowed", "", "%s takes only %s", r->path, allowed);
    }
    const char *encoding = http_header(x, "Content-Encoding");
    return !encoding || !strcasecmp(encoding, "identity") ||
           API_FAIL(err, 415, "unsupported_encoding", "", "the body must come without a Content-Encoding");
}

/* A browser sends a plain POST for any page, without asking first. */
static const api_error *refusal_of_stranger(const service *s, const http_exchange *x)
{
    static const api_error FOREIGN_ORIGIN = {
        403, "origin_not_allowed", "", {"this origin is not in --cors-origins"}};
    static const api_error FOREIGN_HOST = {
        403,
        "host_not_allowed",
        "",
        {"without an API key, this server answers only to localhost and to the hosts in --cors-origins"}};
    const options *o = s->options;
    if (s->trusts_loopback && !access_host_is_local(o->host, o->cors_origins, x))
        return &FOREIGN_HOST;
    return access_origin_is_welcome(o->cors_origins, x) ? NULL : &FOREIGN_ORIGIN;
}

/* All that can be refused without the body is refused before a byte of it is kept. */
static void on_head(void *context, http_exchange *x)
{
    service *s = context;
    add_common_headers(s, x);
    const api_error *stranger = refusal_of_stranger(s, x);
    if (stranger) {
        refuse(s, x, stranger);
        return;
    }
    if (cors_is_preflight(x)) {
        http_reply(x, 204, &(buf){0});
        return;
    }
    if (page_serve(x))
        return;
    const route *r = find_route(http_path(x));
    tenant *t = access_authenticate(s->keys, x);
    api_error err;
    buf body = {0};
    if (!may_use(x, r, t, &err) || (r->get && !r->get(s, x, &body, &err)) ||
        (r->call && http_body_is_worth_sparing(x) && !call_has_room(s, t, &err)))
        refuse(s, x, &err);
    else if (r->content_type)
        http_reply_as(x, 200, r->content_type, &body);
    else if (r->get)
        http_reply(x, 200, &body);
    else
        http_read_body(x, tenant_owner(t));
    buf_free(&body);
}

/* The key is looked up again, since the keys may have changed while the body came. */
static void on_body(void *context, http_exchange *x)
{
    service *s = context;
    const route *r = find_route(http_path(x));
    const tenant *t = access_authenticate(s->keys, x);
    api_error err;
    if (may_use(x, r, t, &err) && call_has_room(s, t, &err))
        call_start(s, x, t, r->call, begin_record(s, x, r, t));
    else
        refuse(s, x, &err);
}

static void on_refusal(void *context, http_exchange *x, int status, const char *code, const char *message)
{
    if (!http_has_added_headers(x))
        add_common_headers(context, x);
    api_error err;
    api_error_set(&err, status, code, "", "%s", message);
    refuse(context, x, &err);
}

http_handlers routes_handlers(service *s)
{
    return (http_handlers){on_head, on_body, on_refusal, s};
}
