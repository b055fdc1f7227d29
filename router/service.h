/* What the routes share. router.c owns it; loop thread only. */
#pragma once

#include <sys/queue.h>

#include "router/access/keys.h"
#include "router/admission.h"
#include "router/api/reply_format.h"
#include "router/control.h"
#include "router/http/server.h"
#include "router/image_intake.h"
#include "router/metrics/metrics.h"
#include "router/offload.h"

typedef struct {
    const options *options;
    struct event_base *base;
    served_model *model;
    key_ring *keys;
    http_server *http;
    control *control;
    offload *offload;
    image_intake *images;
    metrics *metrics;
    exporter *exporter; /* NULL unless spans are wanted */
    int64_t started_s;
    bool draining;
    bool trusts_loopback; /* it has no key, and listens there alone */

    LIST_HEAD(, call) calls; /* the requests that have been admitted */
    int n_calls;
    admission *admission;
    struct event *granting;  /* starts the choices that have got places */
    int64_t inline_after_us; /* until then, even small bodies are read off the loop */
    buf scratch;             /* for one write at a time */
} service;

/* The longest sequence that workers take or, before any has joined, that the model does. */
uint32_t service_max_context(const service *s);

extern const api_error SHUTTING_DOWN, NO_WORKER;

/* Answers, in `format`, with an error's status and body. */
void service_refuse(http_exchange *x, const reply_format *format, const api_error *err);
