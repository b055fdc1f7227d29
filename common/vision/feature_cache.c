#include "vision/feature_cache.h"

#include <string.h>

#include "base/alloc.h"
#include "base/error.h"

typedef struct {
    digest content;
    uint64_t last_use;
    int n_tokens;
    int32_t *slots;
} entry;

struct feature_cache {
    entry entries[MAX_CACHED_IMAGES];
    int n_entries, n_free;
    uint64_t n_uses;
    int32_t free_slots[];
};

feature_cache *feature_cache_create(int n_slots)
{
    feature_cache *cache = xcalloc(1, sizeof *cache + n_slots * sizeof *cache->free_slots);
    for (; cache->n_free < n_slots; cache->n_free++)
        cache->free_slots[cache->n_free] = cache->n_free;
    return cache;
}

void feature_cache_free(feature_cache *cache)
{
    for (int i = 0; cache && i < cache->n_entries; i++)
        free(cache->entries[i].slots);
    free(cache);
}

const int32_t *feature_cache_find(feature_cache *cache, const digest *content)
{
    for (entry *e = cache->entries; e < cache->entries + cache->n_entries; e++) {
        if (digest_equal(&e->content, content)) {
            e->last_use = ++cache->n_uses;
            return e->slots;
        }
    }
    return NULL;
}

static void forget_oldest(feature_cache *cache)
{
    CHECK(cache->n_entries > 0);
    entry *oldest = cache->entries;
    for (entry *e = oldest; e < cache->entries + cache->n_entries; e++)
        if (e->last_use < oldest->last_use)
            oldest = e;
    int32_t *slots = oldest->slots;
    memcpy(cache->free_slots + cache->n_free, slots, oldest->n_tokens * sizeof *slots);
    cache->n_free += oldest->n_tokens;
    *oldest = cache->entries[--cache->n_entries];
    free(slots);
}

const int32_t *feature_cache_add(feature_cache *cache, const digest *content, int n_tokens)
{
    while (cache->n_free < n_tokens || cache->n_entries == MAX_CACHED_IMAGES)
        forget_oldest(cache);
    int32_t *slots = xcalloc(n_tokens, sizeof *slots);
    cache->n_free -= n_tokens;
    memcpy(slots, cache->free_slots + cache->n_free, n_tokens * sizeof *slots);
    cache->entries[cache->n_entries++] = (entry){*content, ++cache->n_uses, n_tokens, slots};
    return slots;
}
