/* Threads for work that would stall the loop. Large jobs never get all of them, so small ones do not wait for
 * large ones. These functions are for the loop's thread. */
#pragma once

#include <event2/event.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct offload offload;

offload *offload_create(struct event_base *base);

/* Completes every job first. */
void offload_free(offload *pool);

/* Calls `work` on another thread, and then `done` from the loop. `n_bytes` is the size of its input. Among
 * jobs of like size, the oldest of the tenant with the fewest running goes first. The caller bounds the
 * number of jobs. */
void offload_run(offload *pool, uint64_t tenant, size_t n_bytes, void (*work)(void *job),
                 void (*done)(void *job), void *job);

/* True if the job had not started. Then neither function is called. */
bool offload_cancel(offload *pool, const void *job);
