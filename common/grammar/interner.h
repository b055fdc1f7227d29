/* Numbers distinct lists of words from 0 up, in order of first sight. A zeroed one is empty. */
#pragma once

#include <stdbool.h>

#include "base/vec.h"

typedef VEC(int32_t) word_vec;

typedef struct {
    const int32_t *words;
    int count;
} word_span;

typedef struct {
    word_vec words, ends;
    struct interner_slot *slots;
    size_t n_slots;
    uint64_t seed; /* secret, so that no input can be made to collide */
} interner;

bool word_span_equal(word_span a, word_span b);

void word_vec_sort_unique(word_vec *list);

/* `list` must not point into the interner. */
int32_t interner_put(interner *t, word_span list);
void interner_free(interner *t);

static inline int32_t interner_count(const interner *t)
{
    return (int32_t)t->ends.count;
}

/* Valid until the next put. */
static inline word_span interner_get(const interner *t, int32_t id)
{
    int32_t start = id ? t->ends.items[id - 1] : 0;
    return (word_span){t->words.items + start, t->ends.items[id] - start};
}

static inline word_span word_vec_span(const word_vec *v)
{
    return (word_span){v->items, (int)v->count};
}
