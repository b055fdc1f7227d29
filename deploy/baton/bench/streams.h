/* Many HTTP requests at once on one thread, each on a connection of its own. Connections are reused. */
#pragma once

#include "deploy/baton/client/http.h"

typedef struct streams streams;

/* Set `request` and `owner`. It must stay where it is until it has ended or been cancelled. */
typedef struct {
    http_request request;
    void *owner;

    http_outcome outcome;
    bool timed_out;
    http_response response; /* the owner frees its body */
    error err;

    http_client *client;
    void *handle;
} stream;

/* Called once for each stream that ends, which may then be freed. It must not start another. */
typedef void stream_handler(void *context, stream *ended);

streams *streams_create(stream_handler *on_end, void *context, error *err);

/* Every stream has ended or been cancelled. */
void streams_free(streams *pool);

/* May call the handler before it returns. */
void streams_start(streams *pool, stream *s);

/* Without a call to the handler. */
void streams_cancel(streams *pool, stream *s);

/* Does the work that is ready. If there is none, first waits up to `wait_us`, or for a signal. */
void streams_poll(streams *pool, int64_t wait_us);
