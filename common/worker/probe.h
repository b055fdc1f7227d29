/* Answers GET /health and GET /ready for a worker, on a thread of its own, one request to a connection. */
#pragma once

#include "base/error.h"
#include "worker/vitals.h"

enum {
    PROBE_MAX_CLIENTS = 64, /* a connection is closed once so many have followed it */
    PROBE_MAX_REQUEST_BYTES = 4096,
    PROBE_PATIENCE_S = 2, /* for a whole request */
};

typedef struct probe probe;

/* `leader` is the answer to GET /leader, or NULL. It and `v` must outlive the probe. Port 0 takes a free one.
 */
probe *probe_open(const char *host, int port, const vitals *v, const char *leader, error *err);
void probe_close(probe *p);

int probe_port(const probe *p);
