/* Threads for work that would stall the loop. These functions are for the loop's thread. */
#pragma once

#include <event2/event.h>

typedef struct offload offload;

offload *offload_create(struct event_base *base);

/* Completes every job first. */
void offload_free(offload *pool);

/* Calls `work` on another thread, oldest job first, and then `done` from the loop. The caller bounds the
 * number of jobs. */
void offload_run(offload *pool, void (*work)(void *job), void (*done)(void *job), void *job);
