/* A hash table from 64-bit ids to pointers. A zeroed one is empty. It does not own the values. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    struct idmap_slot *slots;
    size_t count, capacity;
} idmap;

void *idmap_get(const idmap *map, uint64_t id);

/* Replaces any earlier value. `value` is not NULL. */
void idmap_put(idmap *map, uint64_t id, void *value);

/* Returns the value that was there, or NULL. */
void *idmap_remove(idmap *map, uint64_t id);

void idmap_free(idmap *map);
