#include "grammar/mask_cache.h"

#include "base/alloc.h"
#include "base/error.h"
#include "base/idmap.h"
#include "base/macros.h"

typedef struct {
    uint64_t key, last_step;
    bool reused; /* since the hand last passed; it then gets a second chance */
} slot_entry;

struct mask_cache {
    int n_slots, n_words, hand;
    uint64_t step;
    slot_entry *slots;
    uint32_t *words;
    idmap by_key;
};

mask_cache *mask_cache_create(int n_slots, int vocab)
{
    mask_cache *cache = xmalloc(sizeof *cache);
    *cache = (mask_cache){.n_slots = n_slots, .n_words = CEIL_DIV(vocab, 32), .step = 1};
    cache->slots = xcalloc(n_slots, sizeof *cache->slots);
    cache->words = xcalloc((size_t)n_slots * cache->n_words, sizeof *cache->words);
    return cache;
}

void mask_cache_free(mask_cache *cache)
{
    if (!cache)
        return;
    idmap_free(&cache->by_key);
    free(cache->slots);
    free(cache->words);
    free(cache);
}

void mask_cache_begin_step(mask_cache *cache)
{
    cache->step++;
}

static slot_entry *evict(mask_cache *cache)
{
    for (int n_passed = 0;; n_passed++) {
        CHECK(n_passed < 2 * cache->n_slots);
        slot_entry *slot = &cache->slots[cache->hand];
        cache->hand = (cache->hand + 1) % cache->n_slots;
        if (slot->last_step != cache->step && !slot->reused) {
            mask_cache_drop(cache, (int)(slot - cache->slots));
            return slot;
        }
        slot->reused = false;
    }
}

int mask_cache_take(mask_cache *cache, uint64_t key, bool *fresh)
{
    slot_entry *slot = idmap_get(&cache->by_key, key);
    *fresh = !slot;
    if (!slot) {
        slot = evict(cache);
        idmap_put(&cache->by_key, key, slot);
    }
    *slot = (slot_entry){key, cache->step, !*fresh};
    return (int)(slot - cache->slots);
}

void mask_cache_drop(mask_cache *cache, int slot)
{
    if (cache->slots[slot].key)
        idmap_remove(&cache->by_key, cache->slots[slot].key);
    cache->slots[slot] = (slot_entry){0};
}

uint32_t *mask_cache_words(const mask_cache *cache, int slot)
{
    return cache->words + (size_t)slot * cache->n_words;
}
