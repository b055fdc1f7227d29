/* A set of short page keys, at 12 to 24 bytes each. A zeroed one is empty. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/random.h"

typedef struct {
    uint64_t *slots; /* 0 where empty */
    size_t count, capacity;
} key_set;

/* Keys are never 0. Adding one that is there, or removing one that is not, changes nothing. */
void key_set_add(key_set *set, uint64_t key);
void key_set_remove(key_set *set, uint64_t key);
void key_set_free(key_set *set);

static inline size_t key_set_home(const key_set *set, uint64_t key)
{
    return random_mix(key) & (set->capacity - 1);
}

/* Where the key is, or where it would go. The set has slots. */
static inline uint64_t *key_set_probe(const key_set *set, uint64_t key)
{
    size_t at = key_set_home(set, key);
    while (set->slots[at] && set->slots[at] != key)
        at = (at + 1) & (set->capacity - 1);
    return &set->slots[at];
}

static inline bool key_set_has(const key_set *set, uint64_t key)
{
    return set->count && *key_set_probe(set, key);
}

/* GCC would otherwise find that the function has no effect, and drop the call. */
static inline __attribute__((always_inline)) void key_set_prefetch(const key_set *set, uint64_t key)
{
    if (!set->count)
        return;
    /* A run of full slots often crosses into the next cache line. */
    size_t home = key_set_home(set, key);
    __builtin_prefetch(&set->slots[home]);
    __builtin_prefetch(&set->slots[(home + 4) & (set->capacity - 1)]);
}
