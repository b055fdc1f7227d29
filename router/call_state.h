/* What a call's parts share: call.c admits and reads it, call_choices.c generates, and call_delivery.c sends.
 */
#pragma once

#include <stdatomic.h>

#include "router/api/reply.h"
#include "router/call.h"

typedef struct call call;

/* One choice's place in the cluster. */
typedef struct {
    call *call;
    generation *generation; /* NULL until it starts, and once it has ended */
} strand;

struct call {
    LIST_ENTRY(call) entry;
    service *service;
    http_exchange *exchange;
    tenant tenant;
    ticket ticket;
    const api_endpoint *endpoint;
    request_record *record;
    uint32_t max_context;

    /* While `reading`, another thread owns these, and ending the call only marks it `abandoned`. */
    bool reading;
    atomic_bool abandoned;
    buf body;
    bool valid;
    api_error error;
    api_reading read;
    image_job *images; /* NULL without any */

    reply *reply; /* NULL for a route that generates nothing */
    strand *strands;
    size_t n_strands, n_started;
    bool named_workers;
    char fingerprint[48];     /* from the first output on */
    struct event *keep_alive; /* of a stream */
    bool wrote_lately;
    size_t answered_bytes; /* of `read.answer` */
};

static inline cluster *cluster_of(const call *c)
{
    return control_cluster(c->service->control);
}

/* Both free the call, unless another thread is reading it. The first is for a client that has had its answer,
 * or has left. */
void call_end(void *context);
void call_fail(call *c, const api_error *err);

/* Counts what the call keeps against the router's memory. False if that is short, and the call is to fail. */
bool call_hold_memory(call *c, api_error *err);

void call_generate(call *c);
void call_cancel_choices(call *c);

/* For the headers, which go out with the first write. */
void call_name_workers(call *c, generation_route route);

void call_start_keep_alive(call *c);

/* Sends what is ready as the client takes it, and ends the call after the last of it. */
void call_deliver(void *context);

void call_deliver_error(call *c, const api_error *err);
