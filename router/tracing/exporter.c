#include "router/tracing/exporter.h"

#include <curl/curl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "base/alloc.h"
#include "base/log.h"
#include "router/text/json_out.h"

enum { BATCH_BYTES = 256 << 10, MAX_WAITING_BYTES = 4 << 20, PERIOD_S = 1, TIMEOUT_MS = 5000 };

typedef struct {
    buf spans;
    uint64_t n_requests;
} batch;

struct exporter {
    pthread_t thread;
    pthread_mutex_t lock; /* of `waiting` and `closing` */
    pthread_cond_t wake;
    batch waiting;
    bool closing;
    _Atomic uint64_t n_dropped;

    /* The thread's own. */
    CURL *curl;
    struct curl_slist *headers;
    buf opening; /* of a body, up to its first span */
    bool failing;
};

static size_t discard(char *data, size_t size, size_t count, void *context)
{
    (void)data, (void)context;
    return size * count;
}

static void send_batch(exporter *e, const batch *b)
{
    char *body = xformat("%s%s]}]}]}", e->opening.data, b->spans.data);
    long status = 0;
    curl_easy_setopt(e->curl, CURLOPT_POSTFIELDS, body);
    CURLcode result = curl_easy_perform(e->curl);
    curl_easy_getinfo(e->curl, CURLINFO_RESPONSE_CODE, &status);
    free(body);
    bool failed = result != CURLE_OK || status / 100 != 2;
    if (failed && !e->failing && result != CURLE_OK)
        log_warn("dropping spans: %s; --otlp-traces-endpoint must take OTLP over HTTP, usually on port 4318",
                 curl_easy_strerror(result));
    else if (failed && !e->failing)
        log_warn("dropping spans: the collector answers with status %ld", status);
    e->failing = failed;
    e->n_dropped += failed ? b->n_requests : 0;
}

static void *run(void *context)
{
    exporter *e = context;
    for (bool last = false; !last;) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec += PERIOD_S;
        pthread_mutex_lock(&e->lock);
        for (int late = 0; !late && !e->closing && e->waiting.spans.length < BATCH_BYTES;)
            late = pthread_cond_timedwait(&e->wake, &e->lock, &until);
        batch taken = e->waiting;
        e->waiting = (batch){0};
        last = e->closing;
        pthread_mutex_unlock(&e->lock);
        if (taken.n_requests)
            send_batch(e, &taken);
        buf_free(&taken.spans);
    }
    return NULL;
}

/* A URL without a path is the collector's own. The caller frees the result with curl_free. */
static char *traces_url(const char *url)
{
    CURLU *parts = curl_url();
    char *path = NULL, *whole = NULL;
    if ((strncmp(url, "http://", 7) == 0 || strncmp(url, "https://", 8) == 0) &&
        curl_url_set(parts, CURLUPART_URL, url, 0) == CURLUE_OK &&
        curl_url_get(parts, CURLUPART_PATH, &path, 0) == CURLUE_OK) {
        if (strcmp(path, "/") == 0)
            curl_url_set(parts, CURLUPART_PATH, "/v1/traces", 0);
        curl_url_get(parts, CURLUPART_URL, &whole, 0);
    }
    curl_free(path);
    curl_url_cleanup(parts);
    return whole;
}

/* NAME=VALUE,... with percent-encoded values. */
static bool add_headers(exporter *e, const char *list, error *err)
{
    char *copy = xstrdup(list ? list : ""), *rest;
    bool ok = true;
    for (char *item = strtok_r(copy, ",", &rest); ok && item; item = strtok_r(NULL, ",", &rest)) {
        char *header = curl_easy_unescape(e->curl, item + strspn(item, " "), 0, NULL);
        ok = header && strchr(header, '=') && !strpbrk(header, "\r\n");
        if (ok) {
            *strchr(header, '=') = ':';
            e->headers = curl_slist_append(e->headers, header);
        }
        curl_free(header);
    }
    free(copy);
    return ok || FAIL(err, "OTEL_EXPORTER_OTLP_HEADERS must be NAME=VALUE[,...]");
}

static void write_opening(buf *out)
{
    const char *name = getenv("OTEL_SERVICE_NAME");
    buf_append_text(out, "{\"resourceSpans\":[{\"resource\":{\"attributes\":[{\"key\":\"service.name\","
                         "\"value\":{\"stringValue\":");
    json_out_text(out, name && *name ? name : "baton");
    buf_append_text(out, "}}]},\"scopeSpans\":[{\"scope\":{\"name\":\"baton\",\"version\":\"" BATON_VERSION
                         "\"},\"spans\":[");
}

static bool prepare(exporter *e, const char *url, error *err)
{
    char *whole = traces_url(url);
    if (!whole)
        return FAIL(err, "--otlp-traces-endpoint: Baton speaks OTLP over HTTP, not gRPC; give a URL such as "
                         "http://collector:4318");
    curl_easy_setopt(e->curl, CURLOPT_URL, whole);
    curl_free(whole);
    e->headers = curl_slist_append(curl_slist_append(NULL, "Content-Type: application/json"), "Expect:");
    curl_easy_setopt(e->curl, CURLOPT_HTTPHEADER, e->headers);
    curl_easy_setopt(e->curl, CURLOPT_WRITEFUNCTION, discard);
    curl_easy_setopt(e->curl, CURLOPT_USERAGENT, "baton/" BATON_VERSION);
    curl_easy_setopt(e->curl, CURLOPT_TIMEOUT_MS, (long)TIMEOUT_MS);
    curl_easy_setopt(e->curl, CURLOPT_NOSIGNAL, 1L);
    const char *authorities = getenv("SSL_CERT_FILE");
    if (authorities && *authorities)
        curl_easy_setopt(e->curl, CURLOPT_CAINFO, authorities);
    write_opening(&e->opening);
    return add_headers(e, getenv("OTEL_EXPORTER_OTLP_HEADERS"), err);
}

static void release(exporter *e)
{
    curl_easy_cleanup(e->curl);
    curl_slist_free_all(e->headers);
    curl_global_cleanup();
    buf_free(&e->opening);
    free(e);
}

exporter *exporter_open(const char *url, error *err)
{
    exporter *e = xmalloc(sizeof *e);
    *e = (exporter){.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
    CHECK(curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK && (e->curl = curl_easy_init()));
    if (!prepare(e, url, err)) {
        release(e);
        return NULL;
    }
    CHECK(pthread_create(&e->thread, NULL, run, e) == 0);
    return e;
}

void exporter_close(exporter *e)
{
    if (!e)
        return;
    pthread_mutex_lock(&e->lock);
    e->closing = true;
    pthread_cond_signal(&e->wake);
    pthread_mutex_unlock(&e->lock);
    pthread_join(e->thread, NULL);
    release(e);
}

void exporter_add(exporter *e, const buf *spans)
{
    batch *b = &e->waiting;
    pthread_mutex_lock(&e->lock);
    if (b->spans.length + spans->length > MAX_WAITING_BYTES) {
        e->n_dropped++;
    } else {
        json_out_separator(&b->spans, b->n_requests++);
        buf_append(&b->spans, spans->data, spans->length);
    }
    if (b->spans.length >= BATCH_BYTES)
        pthread_cond_signal(&e->wake);
    pthread_mutex_unlock(&e->lock);
}

uint64_t exporter_count_dropped(const exporter *e)
{
    return e->n_dropped;
}
