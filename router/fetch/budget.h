/* Memory that requests share. Any thread. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct {
    size_t limit_bytes;
    atomic_size_t used_bytes;
} budget;

/* Takes all or nothing, and adds it to `*held_bytes`, the caller's own count. */
static inline bool budget_take(budget *b, size_t n_bytes, size_t *held_bytes)
{
    size_t used = b->used_bytes;
    do {
        if (n_bytes > b->limit_bytes - used)
            return false;
    } while (!atomic_compare_exchange_weak(&b->used_bytes, &used, used + n_bytes));
    *held_bytes += n_bytes;
    return true;
}

static inline void budget_return(budget *b, size_t *held_bytes)
{
    b->used_bytes -= *held_bytes;
    *held_bytes = 0;
}
