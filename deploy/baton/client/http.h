/* A blocking HTTP client that keeps its connections. One thread uses a client at a time.
 *
 * It honours the usual proxy variables, except towards loopback, and SSL_CERT_FILE, CURL_CA_BUNDLE,
 * REQUESTS_CA_BUNDLE and SSL_CERT_DIR. */
#pragma once

#include <signal.h>
#include <stdint.h>

#include "base/buf.h"
#include "base/error.h"

typedef struct http_client http_client;

/* Takes the next piece of a 2xx body. Returning false ends the request with that error. */
typedef bool http_sink(void *context, int status, const char *data, size_t length, error *err);

typedef struct {
    const char *url;
    const char *token;     /* a bearer token for the URL's own scheme, host and port only; may be NULL */
    const char *json;      /* the body of a POST; NULL for a GET */
    int64_t first_byte;    /* above 0, asks for the rest from here; a server may send everything, with 200 */
    int timeout_ms;        /* for the whole request; 0 for none */
    int stall_s;           /* without a byte arriving; 0 for none */
    bool follow_redirects; /* never from https to http */
    bool direct;           /* ignores proxies */
    bool any_certificate;  /* only for this process's own child, on a port that it reserved */
    http_sink *sink;       /* NULL collects the body, up to 16 MiB */
    void *context;
    const volatile sig_atomic_t *cancelled; /* may be NULL */
} http_request;

typedef enum {
    HTTP_ANSWERED,    /* with any status */
    HTTP_UNREACHABLE, /* no connection was made */
    HTTP_BROKEN,      /* it failed or stalled on the way, so another try may work */
    HTTP_GAVE_UP,     /* a bad request or certificate, the sink's refusal, or cancellation */
} http_outcome;

typedef struct {
    int status;
    buf body; /* whatever the sink did not get; the caller frees it, whatever the outcome */
} http_response;

http_client *http_client_create(void);
void http_client_free(http_client *client);

/* Sets `err` unless the outcome is HTTP_ANSWERED. */
http_outcome http_send(http_client *client, const http_request *request, http_response *response, error *err);

/* A header of the latest response, or NULL. Valid until the next call on this client. */
const char *http_header(http_client *client, const char *name);
