/* Follows one request, and counts it in the metrics, the history and the log. It is given the time, and
 * allocates nothing for a token. Loop thread only. */
#pragma once

#include "router/api/reply_format.h"
#include "router/metrics/metrics.h"

typedef struct request_record request_record;

/* `id` is copied; `path` is a constant. `t` is NULL without a valid key. */
request_record *record_begin(metrics *m, const char *id, const char *path, const tenant *t, int64_t now_us);

/* Joins the trace that a header names, if any, or else starts one where spans are exported. */
void record_trace(request_record *r, const char *traceparent);

/* The request has been read, and its choices are about to be generated. */
void record_generating(request_record *r, const api_request *request, int64_t now_us);

void record_attempt(request_record *r, size_t choice, const attempt_event *event, int64_t now_us);

/* `route` comes along because an output can overtake every milestone that a prefill worker reports. `usage`
 * is the whole reply's, with this output in it, so that counters agree with what clients are billed. */
void record_output(request_record *r, size_t choice, const Wire__Output *output, generation_route route,
                   const reply_usage *usage, int64_t now_us);

void record_finish(request_record *r, size_t choice, reply_cause cause, int64_t now_us);

/* `code` is a constant or NULL. A request that ends without a status was left by its client. */
void record_status(request_record *r, int status, const char *code);

/* Both free the record. */
void record_end(request_record *r, int64_t now_us);
void record_refusal(request_record *r, const api_error *err, int64_t now_us);
