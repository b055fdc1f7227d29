/* Follows one streamed reply from any OpenAI-compatible server. It is given the time. */
#pragma once

#include <stdint.h>

#include "deploy/baton/client/sse.h"

typedef enum {
    FAILURE_NONE,
    FAILURE_STATUS,      /* an HTTP status other than 200 */
    FAILURE_UNREACHABLE, /* no connection */
    FAILURE_TIMEOUT,
    FAILURE_BROKEN,      /* the stream broke off */
    FAILURE_ERROR_EVENT, /* the stream carried an error */
    FAILURE_MALFORMED,
    FAILURE_NO_USAGE,
} failure;

typedef struct {
    int n_prompt, n_output;
    int n_cached, n_accepted, n_rejected; /* -1 if the server does not say */
} usage;

typedef struct {
    int64_t first_output_us, last_chunk_us;
    int64_t n_chunks;
    usage usage;
    buf text; /* without reasoning, and only if kept */
    failure failure;

    bool keeps_text, has_output, has_usage, has_ended;
    int64_t now_us;
    sse_reader events;
} reply;

/* `r` must stay where it is. */
void reply_init(reply *r, bool keep_text);
void reply_clear(reply *r);

/* These two set `failure` and `err` when they return false. */
bool reply_feed(reply *r, const char *bytes, size_t length, int64_t now_us, error *err);
bool reply_finish(reply *r, error *err);
