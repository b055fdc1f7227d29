/* Growable arrays of any type. A zeroed one is empty. */
#pragma once

#include <stdint.h>
#include <string.h>

#include "base/alloc.h"

#define VEC(type)                                                                                            \
    struct {                                                                                                 \
        type *items;                                                                                         \
        size_t count, capacity;                                                                              \
    } /* NOLINT(bugprone-macro-parentheses) */

typedef VEC(int32_t) token_vec;

static inline __attribute__((returns_nonnull)) void *vec_grow(void *items, size_t *capacity, size_t wanted,
                                                              size_t item_size)
{
    if (items && wanted <= *capacity)
        return items;
    *capacity = wanted > 2 * *capacity ? wanted : 2 * *capacity;
    return xrealloc(items, *capacity, item_size);
}

#define vec_reserve(v, wanted)                                                                               \
    ((v)->items = vec_grow((v)->items, &(v)->capacity, (wanted), sizeof *(v)->items))
#define vec_push(v, ...)                                                                                     \
    (vec_reserve(v, (v)->count + 1), (v)->items[(v)->count] = (__VA_ARGS__), (void)(v)->count++)

#define vec_append(v, source, n)                                                                             \
    do {                                                                                                     \
        size_t added_ = (n);                                                                                 \
        vec_reserve(v, (v)->count + added_);                                                                 \
        if (added_)                                                                                          \
            memcpy((v)->items + (v)->count, (source), added_ * sizeof *(v)->items);                          \
        (v)->count += added_;                                                                                \
    } while (0)

/* Keeps the order of the other items. */
#define vec_remove(v, index)                                                                                 \
    ((v)->count--, (void)memmove((v)->items + (index), (v)->items + (index) + 1,                             \
                                 ((v)->count - (index)) * sizeof *(v)->items))

#define vec_free(v) (free((v)->items), (v)->items = NULL, (void)((v)->count = (v)->capacity = 0))
