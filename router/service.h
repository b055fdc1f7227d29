/* What the routes share. router.c owns it; loop thread only. */
#pragma once

#include <sys/queue.h>

#include "router/api/served_model.h"
#include "router/control.h"
#include "router/http/server.h"
#include "router/offload.h"

typedef struct {
    const options *options;
    served_model *model;
    control *control;
    offload *offload;
    int64_t started_s;
    bool draining;

    LIST_HEAD(, call) calls; /* the requests that have been admitted */
    int n_calls;
    buf scratch; /* for one write at a time */
} service;

/* The longest sequence that workers take or, before any has joined, that the model does. */
uint32_t service_max_context(const service *s);

extern const api_error SHUTTING_DOWN, NO_WORKER;

/* Ends the exchange with an error: as its status or, once a stream has begun, as its last event. */
void service_fail(http_exchange *x, const api_error *err);
