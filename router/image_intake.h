/* Takes a request's images from their URLs to their pixels, away from the loop. Loop thread only. */
#pragma once

#include <event2/event.h>

#include "options/options.h"
#include "router/api/endpoint.h"

/* The threads and the memory that all requests' images share. */
typedef struct image_intake image_intake;

image_intake *image_intake_create(struct event_base *base, const options *o, const served_model *m,
                                  error *err);

/* Every job must have been cancelled. It completes them. */
void image_intake_free(image_intake *intake);

typedef struct image_job image_job;

/* What it points at belongs to the job until `done`. */
typedef struct {
    const api_endpoint *endpoint;
    api_reading *reading; /* whose prompt has images */
    uint32_t max_context;
    api_error *err;
    void (*done)(void *context, bool ok); /* called once, from the loop, and never from image_job_start */
    void *context;
    uint64_t tenant; /* an owner, as in base/quota.h */
} image_order;

/* Fetches and places the images and then, unless the prompt is only to be counted, prepares them. NULL, with
 * the order's error set, if a URL is one that may not be fetched. */
image_job *image_job_start(image_intake *intake, const image_order *order);

/* Makes it fail once its present step ends. True if it was only queued: then it is over, and `done` is never
 * called. */
bool image_job_cancel(image_job *job);

/* After `done`, and when the pixels are freed: until then they count against the shared memory. */
void image_job_free(image_job *job);
