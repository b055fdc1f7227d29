#include "router/routes.h"

#include <event2/http.h>
#include <openssl/crypto.h>
#include <strings.h>

#include "base/macros.h"
#include "base/sha256.h"
#include "router/call.h"
#include "router/status.h"

static const char MODEL_PATH[] = "/v1/models/";

static bool get_health(service *s, const char *path, buf *out, api_error *err)
{
    (void)s, (void)path, (void)err;
    buf_append_text(out, "{\"status\":\"alive\"}");
    return true;
}

static bool get_ready(service *s, const char *path, buf *out, api_error *err)
{
    (void)path;
    control_refresh(s->control);
    if (s->draining || !cluster_is_ready(control_cluster(s->control))) {
        *err = s->draining ? SHUTTING_DOWN : NO_WORKER;
        return false;
    }
    buf_append_text(out, "{\"status\":\"ready\"}");
    return true;
}

static bool get_cluster(service *s, const char *path, buf *out, api_error *err)
{
    (void)path, (void)err;
    control_refresh(s->control);
    status_write_cluster(s, out);
    return true;
}

static bool get_models(service *s, const char *path, buf *out, api_error *err)
{
    (void)path, (void)err;
    status_write_models(s, out);
    return true;
}

static bool get_model(service *s, const char *path, buf *out, api_error *err)
{
    char *name = evhttp_uridecode(path + strlen(MODEL_PATH), false, NULL);
    CHECK(name);
    bool known = served_model_has_name(s->model, name, err);
    if (known)
        status_write_model(s, name, out);
    free(name);
    return known;
}

typedef struct {
    const char *path;                                                    /* with a closing slash, a prefix */
    bool (*get)(service *s, const char *path, buf *out, api_error *err); /* NULL for a POST route */
    const api_endpoint *call;
    bool needs_no_key;
} route;

static const route ROUTES[] = {
    {"/v1/chat/completions", .call = &CHAT_ENDPOINT},
    {"/v1/completions", .call = &TEXT_ENDPOINT},
    {"/tokenize", .call = &TOKENIZE_ENDPOINT},
    {"/detokenize", .call = &DETOKENIZE_ENDPOINT},
    {"/v1/models", .get = get_models},
    {MODEL_PATH, .get = get_model},
    {"/cluster", .get = get_cluster},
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

/* Compares digests, so that the time taken tells nothing of the key or its length. */
static bool is_key(const char *offered, const char *key)
{
    if (!offered)
        return false;
    sha256 *hash = sha256_create();
    sha256_add(hash, offered, strlen(offered));
    digest a = sha256_finish(hash);
    sha256_add(hash, key, strlen(key));
    digest b = sha256_finish(hash);
    sha256_free(hash);
    return CRYPTO_memcmp(a.bytes, b.bytes, sizeof a.bytes) == 0;
}

static const char *bearer_token(const http_exchange *x)
{
    static const char SCHEME[] = "Bearer ";
    const char *value = http_header(x, "Authorization");
    if (!value || strncasecmp(value, SCHEME, strlen(SCHEME)) != 0)
        return NULL;
    value += strlen(SCHEME);
    return value + strspn(value, " ");
}

static bool may_use(const service *s, http_exchange *x, const route *r, api_error *err)
{
    const char *key = s->options->api_key, *method = http_method(x);
    if (key && *key && !(r && r->needs_no_key) && !is_key(bearer_token(x), key) &&
        !is_key(http_header(x, "x-api-key"), key)) {
        http_add_header(x, "WWW-Authenticate", "Bearer");
        return API_FAIL(err, 401, "invalid_api_key", "", "the API key is missing or wrong");
    }
    if (!r)
        return API_FAIL(err, 404, "unknown_route", "", "there is no route %.200s", http_path(x));
    const char *allowed = r->get ? "GET, HEAD" : "POST";
    if (!*method || !strstr(allowed, method)) {
        http_add_header(x, "Allow", allowed);
        return API_FAIL(err, 405, "method_not_allowed", "", "%s takes only %s", r->path, allowed);
    }
    return true;
}

void routes_handle(void *context, http_exchange *x)
{
    service *s = context;
    const route *r = find_route(http_path(x));
    api_error err;
    buf body = {0};
    if (!may_use(s, x, r, &err) || (r->get && !r->get(s, http_path(x), &body, &err)))
        service_refuse(x, r && r->call ? r->call->format : &OPENAI_FORMAT, &err);
    else if (r->get)
        http_reply(x, 200, &body);
    else
        call_start(s, x, r->call);
    buf_free(&body);
}
