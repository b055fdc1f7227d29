#include "deploy/baton/client/api.h"

#include <string.h>

#include "base/alloc.h"
#include "base/json_field.h"
#include "deploy/baton/client/sse.h"

typedef struct {
    api_chunk_handler *on_chunk;
    void *context;
    bool done;
} stream;

void api_close(api_client *api)
{
    http_client_free(api->http);
    api->http = NULL;
}

char *api_url(const api_client *api, const char *path)
{
    size_t length = strlen(api->url);
    while (length && api->url[length - 1] == '/')
        length--;
    if (length >= 3 && strncmp(api->url + length - 3, "/v1", 3) == 0)
        length -= 3;
    return xformat("%.*s%s", (int)length, api->url, path);
}

const char *api_error_message(const json_t *reply)
{
    const char *kind = json_string_value(json_object_get(reply, "object"));
    const json_t *failure = kind && strcmp(kind, "error") == 0 ? reply : json_field(reply, "error");
    if (!failure)
        return NULL;
    const json_t *message = json_is_string(failure) ? failure : json_object_get(failure, "message");
    return json_is_string(message) ? json_string_value(message) : "an error without a message";
}

void api_describe_refusal(const api_client *api, const http_response *response, error *err)
{
    json_t *reply = json_loadb(buf_text(&response->body), response->body.length, 0, NULL);
    const char *message = api_error_message(reply);
    if (response->status == 401)
        error_set(err, "%s %s; set --api-key or BATON_API_KEY", api->url,
                  api->api_key ? "refused the API key" : "needs an API key");
    else
        error_set(err, "%s answered %d%s%s", api->url, response->status, message ? ": " : "",
                  message ? message : "");
    json_decref(reply);
}

/* Completes and sends `request`. True for a 200 reply. */
static bool exchange(api_client *api, const char *path, const json_t *body, http_request request,
                     http_response *response, error *err)
{
    if (!api->http)
        api->http = http_client_create();
    char *url = api_url(api, path), *json = body ? json_dumps(body, JSON_COMPACT) : NULL;
    request.url = url;
    request.json = json;
    request.token = api->api_key;
    request.direct = api->direct;
    request.any_certificate = api->any_certificate;
    request.cancelled = api->cancelled;
    http_outcome outcome = http_send(api->http, &request, response, err);
    free(json);
    free(url);
    if (outcome == HTTP_UNREACHABLE)
        error_prefix(err, "no cluster answers at %s (start one with `baton up`, or set --url)", api->url);
    else if (outcome != HTTP_ANSWERED)
        error_prefix(err, "%s", api->url);
    else if (response->status != 200)
        api_describe_refusal(api, response, err);
    return outcome == HTTP_ANSWERED && response->status == 200;
}

static json_t *parse_object(const char *text, size_t length, error *err)
{
    json_t *json = json_loadb(text, length, JSON_ALLOW_NUL, NULL);
    if (json_is_object(json))
        return json;
    json_decref(json);
    error_set(err, "the server's reply is not a JSON object");
    return NULL;
}

json_t *api_call(api_client *api, const char *path, const json_t *body, error *err)
{
    http_response response;
    bool ok = exchange(api, path, body, (http_request){.timeout_ms = api->timeout_ms}, &response, err);
    json_t *reply = ok ? parse_object(buf_text(&response.body), response.body.length, err) : NULL;
    buf_free(&response.body);
    return reply;
}

bool api_is_ok(api_client *api, const char *path)
{
    http_response response;
    error ignored;
    bool ok = exchange(api, path, NULL, (http_request){.timeout_ms = api->timeout_ms}, &response, &ignored);
    buf_free(&response.body);
    return ok;
}

static bool on_event(void *context, const char *data, size_t length, error *err)
{
    stream *s = context;
    if (strcmp(data, "[DONE]") == 0) {
        s->done = true;
        return true;
    }
    json_t *chunk = parse_object(data, length, err);
    if (!chunk)
        return false;
    const char *message = api_error_message(chunk);
    bool ok = message ? FAIL(err, "%s", message) : s->on_chunk(s->context, chunk, err);
    json_decref(chunk);
    return ok;
}

static bool on_bytes(void *context, int status, const char *data, size_t length, error *err)
{
    (void)status;
    return sse_feed(context, data, length, err);
}

bool api_stream(api_client *api, const char *path, const json_t *body, api_chunk_handler *on_chunk,
                void *context, error *err)
{
    stream s = {.on_chunk = on_chunk, .context = context};
    sse_reader reader = {.on_event = on_event, .context = &s};
    http_response response;
    bool ok = exchange(api, path, body, (http_request){.sink = on_bytes, .context = &reader}, &response, err);
    buf_free(&response.body);
    sse_free(&reader);
    return ok && (s.done || FAIL(err, "the reply from %s broke off", api->url));
}
