/* A fixed table of token masks, by key. The device holds a copy, so a step uploads only the slots that it
 * fills. One thread only. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct mask_cache mask_cache;

mask_cache *mask_cache_create(int n_slots, int vocab);
void mask_cache_free(mask_cache *cache);

/* Slots found or taken since the last call may be reused again. Fewer than `n_slots` are used in between. */
void mask_cache_begin_step(mask_cache *cache);

/* The key's slot. If it is `fresh`, the caller fills it or drops it. `key` is not 0. */
int mask_cache_take(mask_cache *cache, uint64_t key, bool *fresh);
void mask_cache_drop(mask_cache *cache, int slot);

/* Slots follow each other in memory. */
uint32_t *mask_cache_words(const mask_cache *cache, int slot);
