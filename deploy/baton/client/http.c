#include "deploy/baton/client/http.h"

#include <inttypes.h>
#include <string.h>

#include "base/alloc.h"
#include "base/macros.h"
#include "deploy/baton/client/http_steps.h"

enum { MAX_BODY_BYTES = 16 << 20, MAX_REDIRECTS = 8, CONNECT_TIMEOUT_S = 10, RECEIVE_BYTES = 512 << 10 };

struct http_client {
    CURL *curl;
    char cause[CURL_ERROR_SIZE];

    /* Of the request that is running */
    const http_request *request;
    struct curl_slist *headers;
    http_response *response;
    error *err;
};

http_client *http_client_create(void)
{
    http_client *client = xcalloc(1, sizeof *client);
    client->curl = curl_easy_init();
    CHECK(client->curl);
    return client;
}

void http_client_free(http_client *client)
{
    if (client)
        curl_easy_cleanup(client->curl);
    free(client);
}

static int status_of(CURL *curl)
{
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    return (int)status;
}

static size_t on_data(char *data, size_t size, size_t count, void *context)
{
    http_client *client = context;
    size_t length = size * count;
    int status = status_of(client->curl);
    if (client->request->sink && status / 100 == 2)
        return client->request->sink(client->request->context, status, data, length, client->err) ? length
                                                                                                  : 0;
    if (client->response->body.length + length > MAX_BODY_BYTES) {
        error_set(client->err, "the reply is larger than %d bytes", MAX_BODY_BYTES);
        return 0;
    }
    buf_append(&client->response->body, data, length);
    return length;
}

static int on_progress(void *context, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d)
{
    (void)a, (void)b, (void)c, (void)d;
    const http_client *client = context;
    return *client->request->cancelled;
}

static const char *first_variable(const char *const *names, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const char *value = getenv(names[i]);
        if (value && *value)
            return value;
    }
    return NULL;
}

/* The curl program reads these variables; the library does not. */
static void set_authorities(CURL *curl)
{
    static const char *const files[] = {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"};
    static const char *const folders[] = {"SSL_CERT_DIR"};
    const char *file = first_variable(files, COUNT_OF(files)), *folder = first_variable(folders, 1);
    if (file)
        curl_easy_setopt(curl, CURLOPT_CAINFO, file);
    if (folder)
        curl_easy_setopt(curl, CURLOPT_CAPATH, folder);
}

static void set_route(CURL *curl, const http_request *request)
{
    static const char *const exceptions[] = {"no_proxy", "NO_PROXY"};
    const char *listed = first_variable(exceptions, COUNT_OF(exceptions));
    bool direct = request->direct || (listed && strcmp(listed, "*") == 0);
    char *unproxied = xformat("localhost,127.0.0.0/8,::1,%s", listed ? listed : "");
    curl_easy_setopt(curl, CURLOPT_NOPROXY, direct ? "*" : unproxied);
    free(unproxied);

    bool secure = strncasecmp(request->url, "https:", 6) == 0;
    curl_easy_setopt(curl, CURLOPT_URL, request->url);
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(curl, CURLOPT_REDIR_PROTOCOLS_STR, secure ? "https" : "http,https");
    curl_easy_setopt(curl, CURLOPT_SSL_VERIFYPEER, (long)!request->any_certificate);
    curl_easy_setopt(curl, CURLOPT_SSL_VERIFYHOST, request->any_certificate ? 0L : 2L);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, (long)request->follow_redirects);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, (long)MAX_REDIRECTS);
    set_authorities(curl);
}

static void set_limits(CURL *curl, const http_request *request)
{
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BYTES);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_S);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, (long)request->timeout_ms);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, (long)(request->stall_s > 0));
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)request->stall_s);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, (long)!request->cancelled);
}

/* Returns the headers, which must outlive the request. libcurl keeps Authorization from other origins. */
static struct curl_slist *set_message(CURL *curl, const http_request *request)
{
    struct curl_slist *headers = NULL;
    if (request->token) {
        char *header = xformat("Authorization: Bearer %s", request->token);
        headers = curl_slist_append(headers, header);
        free(header);
    }
    if (request->json) {
        headers = curl_slist_append(headers, "Content-Type: application/json");
        headers = curl_slist_append(headers, "Expect:");
        curl_easy_setopt(curl, CURLOPT_POSTFIELDS, request->json);
    }
    if (request->first_byte > 0) {
        char range[32];
        snprintf(range, sizeof range, "%" PRId64 "-", request->first_byte);
        curl_easy_setopt(curl, CURLOPT_RANGE, range);
    }
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "baton/" BATON_VERSION);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    return headers;
}

static http_outcome outcome_of(CURL *curl, CURLcode code)
{
    curl_off_t until_sent_us = 0;
    switch (code) {
    case CURLE_OK:
        return HTTP_ANSWERED;
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
        return HTTP_UNREACHABLE;
    case CURLE_OPERATION_TIMEDOUT:
        curl_easy_getinfo(curl, CURLINFO_PRETRANSFER_TIME_T, &until_sent_us);
        return until_sent_us ? HTTP_BROKEN : HTTP_UNREACHABLE;
    case CURLE_PARTIAL_FILE:
    case CURLE_GOT_NOTHING:
    case CURLE_SEND_ERROR:
    case CURLE_RECV_ERROR:
    case CURLE_SSL_CONNECT_ERROR:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM:
        return HTTP_BROKEN;
    default:
        return HTTP_GAVE_UP;
    }
}

static bool fits_a_header(const char *text)
{
    while ((unsigned char)*text >= 0x20)
        text++;
    return !*text;
}

CURL *http_begin(http_client *client, const http_request *request, http_response *response, error *err)
{
    *response = (http_response){0};
    if (request->token && !fits_a_header(request->token)) {
        error_set(err, "the key or token holds a control character");
        return NULL;
    }
    CURL *curl = client->curl;
    client->request = request;
    client->response = response;
    client->err = err;
    curl_easy_reset(curl);
    set_route(curl, request);
    set_limits(curl, request);
    client->headers = set_message(curl, request);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->cause);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_data);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, client);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, client);
    return curl;
}

http_outcome http_end(http_client *client, CURLcode code)
{
    CURL *curl = client->curl;
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 1L); /* Closing a connection reports progress too. */
    curl_slist_free_all(client->headers);
    client->response->status = status_of(curl);
    if (code != CURLE_OK && code != CURLE_WRITE_ERROR)
        error_set(client->err, "%s", client->cause[0] ? client->cause : curl_easy_strerror(code));
    return outcome_of(curl, code);
}

http_outcome http_send(http_client *client, const http_request *request, http_response *response, error *err)
{
    CURL *curl = http_begin(client, request, response, err);
    return curl ? http_end(client, curl_easy_perform(curl)) : HTTP_GAVE_UP;
}

const char *http_header(http_client *client, const char *name)
{
    struct curl_header *header;
    return curl_easy_header(client->curl, name, 0, CURLH_HEADER, -1, &header) ? NULL : header->value;
}
