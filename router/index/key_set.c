#include "router/index/key_set.h"

#include "base/alloc.h"

enum { MIN_SLOTS = 16 };

static void resize(key_set *set, size_t capacity)
{
    key_set old = *set;
    set->capacity = capacity;
    set->slots = xcalloc(capacity, sizeof *set->slots);
    for (size_t i = 0; i < old.capacity; i++)
        if (old.slots[i])
            *key_set_probe(set, old.slots[i]) = old.slots[i];
    free(old.slots);
}

void key_set_add(key_set *set, uint64_t key)
{
    if (3 * (set->count + 1) > 2 * set->capacity)
        resize(set, set->capacity ? 2 * set->capacity : MIN_SLOTS);
    uint64_t *slot = key_set_probe(set, key);
    set->count += !*slot;
    *slot = key;
}

void key_set_remove(key_set *set, uint64_t key)
{
    if (!key_set_has(set, key))
        return;
    /* Later keys of the run move back into the hole, so that no tombstone is needed. */
    size_t mask = set->capacity - 1, hole = key_set_probe(set, key) - set->slots;
    for (size_t at = (hole + 1) & mask; set->slots[at]; at = (at + 1) & mask) {
        if (((at - key_set_home(set, set->slots[at])) & mask) >= ((at - hole) & mask)) {
            set->slots[hole] = set->slots[at];
            hole = at;
        }
    }
    set->slots[hole] = 0;
    if (--set->count == 0)
        key_set_free(set);
}

void key_set_free(key_set *set)
{
    free(set->slots);
    *set = (key_set){0};
}
