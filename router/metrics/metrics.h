/* What a router measures, and its two views: Prometheus's and the live page's. Requests come in through
 * record.h. Loop thread only. */
#pragma once

#include "base/buf.h"
#include "router/access/keys.h"
#include "router/cluster/cluster.h"
#include "router/http/server.h"
#include "router/tracing/exporter.h"

#define PROMETHEUS_CONTENT_TYPE "text/plain; version=0.0.4; charset=utf-8"

typedef struct metrics metrics;

typedef struct {
    const char *model_name; /* outlives the metrics */
    int64_t max_context;    /* the model's own, so that every router has the same buckets */
    int log_fd;             /* gets a JSON line for each request; -1 for no log */
    exporter *exporter;     /* gets each request's spans, and outlives the metrics; may be NULL */
} metrics_config;

metrics *metrics_create(const metrics_config *config);

/* Every record must have ended. */
void metrics_free(metrics *m);

void metrics_write_prometheus(const metrics *m, const cluster *c, http_load load, bool with_addresses,
                              buf *out);

/* The body of /activity. It lists only the viewer's own requests, unless that is an operator. */
void metrics_write_activity(const metrics *m, const cluster *c, const tenant *viewer, int64_t now_us,
                            buf *out);
