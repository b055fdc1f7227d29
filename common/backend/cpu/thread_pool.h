/* Threads that share the items of one loop at a time. One thread owns the pool, and works too. Idle threads
 * spin briefly, then sleep. A loop never waits for a thread that has not joined it, so it goes on at the
 * owner's speed when other processes have the cores. */
#pragma once

#include <stddef.h>

#include "base/error.h"

enum { MAX_THREADS = 1024 };

typedef struct thread_pool thread_pool;

/* `thread` is below the pool's size, and 0 for the owner. */
typedef void thread_pool_fn(const void *context, int item, int thread);

/* The cores that this process may use, by its affinity and its control group's quota. */
int thread_pool_default_size(void);

thread_pool *thread_pool_create(int n_threads, error *err);
void thread_pool_free(thread_pool *pool);

/* Returns when every item is done. A thread mostly gets consecutive items. `item_ns`, a rough guess at one
 * item's time, decides how finely they are shared, if at all. */
void thread_pool_run(thread_pool *pool, int n_items, size_t item_ns, thread_pool_fn *fn, const void *context);
