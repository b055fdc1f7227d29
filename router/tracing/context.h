/* A request's place in a distributed trace, as W3C Trace Context gives it. */
#pragma once

#include <stdbool.h>

typedef struct {
    char trace_id[33];  /* in hex; empty outside any trace */
    char parent_id[17]; /* the caller's span; empty if the trace starts here */
    bool sampled;
} trace_context;

/* Reads a traceparent header. One that is NULL or malformed gives no trace. */
trace_context trace_context_read(const char *traceparent);

trace_context trace_context_start(void);
