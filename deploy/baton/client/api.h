/* Calls to a router's HTTP API, from one thread at a time. */
#pragma once

#include <jansson.h>

#include "deploy/baton/client/http.h"
#include "options/flags.h"

enum { API_TIMEOUT_MS = 10000 };

/* Fill in the settings and leave `http` NULL; the first call makes it. */
typedef struct {
    const char *url; /* with or without a final /v1 */
    const char *api_key;
    bool direct;          /* ignores proxies */
    bool any_certificate; /* as in http_request */
    int timeout_ms;       /* of api_call; 0 for none */
    const volatile sig_atomic_t *cancelled;
    http_client *http;
} api_client;

/* The rows of a command whose settings hold an api_client at `offset`. */
/* clang-format off */
#define API_FLAGS(offset)                                                                                    \
    {"url", "URL", FLAG_TEXT, (offset) + offsetof(api_client, url), "http://127.0.0.1:8000",                 \
     .help = "The router's address"},                                                                        \
    {"api-key", "KEY", FLAG_TEXT, (offset) + offsetof(api_client, api_key),                                  \
     .help = "The router's key, if it has one"}
/* clang-format on */

void api_close(api_client *api);

/* The caller frees the result. */
char *api_url(const api_client *api, const char *path);

/* What a reply or chunk says went wrong, in the forms that servers use; NULL if it is no error. */
const char *api_error_message(const json_t *reply);

/* Puts a reply whose status is not 200 into words. */
void api_describe_refusal(const api_client *api, const http_response *response, error *err);

/* POSTs `body`, or with NULL GETs. Returns the JSON object of a 200 reply, which the caller owns. */
json_t *api_call(api_client *api, const char *path, const json_t *body, error *err);

/* GETs `path` for its status alone. */
bool api_is_ok(api_client *api, const char *path);

/* Takes one chunk of a stream. Returning false ends the stream with that error. */
typedef bool api_chunk_handler(void *context, const json_t *chunk, error *err);

/* POSTs `body`, which asks for a stream. Fails on an error chunk, and on an end without [DONE]. */
bool api_stream(api_client *api, const char *path, const json_t *body, api_chunk_handler *on_chunk,
                void *context, error *err);
