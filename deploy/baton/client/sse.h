/* Reads server-sent events from bytes that arrive in any pieces. Only their data matters here. */
#pragma once

#include "base/buf.h"
#include "base/error.h"

enum { SSE_MAX_EVENT_BYTES = 16 << 20 };

/* Takes one event's data, followed by a NUL. Returning false ends the stream with that error. */
typedef bool sse_handler(void *context, const char *data, size_t length, error *err);

/* Set the first two fields, and leave the rest zero. */
typedef struct {
    sse_handler *on_event;
    void *context;
    buf line, data;
    bool after_return;
} sse_reader;

bool sse_feed(sse_reader *reader, const char *bytes, size_t length, error *err);
void sse_free(sse_reader *reader);
