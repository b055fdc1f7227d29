#include "base/idmap.h"

#include "base/alloc.h"
#include "base/error.h"
#include "base/random.h"

struct idmap_slot {
    uint64_t id;
    void *value; /* NULL in an empty slot */
};

static size_t home_of(const idmap *map, uint64_t id)
{
    return random_mix(id) & (map->capacity - 1);
}

static struct idmap_slot *probe(const idmap *map, uint64_t id)
{
    size_t at = home_of(map, id);
    while (map->slots[at].value && map->slots[at].id != id)
        at = (at + 1) & (map->capacity - 1);
    return &map->slots[at];
}

static void grow(idmap *map)
{
    idmap old = *map;
    map->capacity = old.capacity ? 2 * old.capacity : 16;
    map->slots = xcalloc(map->capacity, sizeof *map->slots);
    for (size_t i = 0; i < old.capacity; i++)
        if (old.slots[i].value)
            *probe(map, old.slots[i].id) = old.slots[i];
    free(old.slots);
}

void *idmap_get(const idmap *map, uint64_t id)
{
    return map->count ? probe(map, id)->value : NULL;
}

void idmap_put(idmap *map, uint64_t id, void *value)
{
    CHECK(value);
    if (2 * (map->count + 1) > map->capacity)
        grow(map);
    struct idmap_slot *slot = probe(map, id);
    map->count += !slot->value;
    *slot = (struct idmap_slot){id, value};
}

void *idmap_remove(idmap *map, uint64_t id)
{
    void *value = idmap_get(map, id);
    if (!value)
        return NULL;
    /* Later entries of the run move back into the hole, so that no tombstone is needed. */
    size_t mask = map->capacity - 1, hole = probe(map, id) - map->slots;
    for (size_t at = (hole + 1) & mask; map->slots[at].value; at = (at + 1) & mask) {
        if (((at - home_of(map, map->slots[at].id)) & mask) >= ((at - hole) & mask)) {
            map->slots[hole] = map->slots[at];
            hole = at;
        }
    }
    map->slots[hole].value = NULL;
    map->count--;
    return value;
}

void idmap_free(idmap *map)
{
    free(map->slots);
    *map = (idmap){0};
}
