#include "grammar/interner.h"

#include "base/random.h"

enum { FIRST_SLOTS = 256 };

struct interner_slot {
    uint32_t hash;
    int32_t number; /* 1 + the id, or 0 when free */
};

static void grow(interner *t)
{
    size_t n_slots = t->n_slots ? 2 * t->n_slots : FIRST_SLOTS;
    struct interner_slot *slots = xcalloc(n_slots, sizeof *slots);
    for (size_t i = 0; i < t->n_slots; i++) {
        if (!t->slots[i].number)
            continue;
        size_t at = t->slots[i].hash & (n_slots - 1);
        while (slots[at].number)
            at = (at + 1) & (n_slots - 1);
        slots[at] = t->slots[i];
    }
    if (!t->n_slots)
        t->seed = random_id();
    free(t->slots);
    t->slots = slots;
    t->n_slots = n_slots;
}

static uint32_t hash_of(const interner *t, word_span list)
{
    uint64_t hash = t->seed;
    for (int i = 0; i < list.count; i++) {
        hash = (hash + (uint32_t)list.words[i]) * RANDOM_STRIDE;
        hash ^= hash >> 29;
    }
    return (uint32_t)random_mix(hash);
}

bool word_span_equal(word_span a, word_span b)
{
    return a.count == b.count && (!a.count || memcmp(a.words, b.words, a.count * sizeof *a.words) == 0);
}

static int ascending(const void *left, const void *right)
{
    return *(const int32_t *)left - *(const int32_t *)right;
}

void word_vec_sort_unique(word_vec *list)
{
    if (list->count < 2)
        return;
    qsort(list->items, list->count, sizeof *list->items, ascending);
    size_t n_kept = 1;
    for (size_t i = 1; i < list->count; i++)
        if (list->items[i] != list->items[n_kept - 1])
            list->items[n_kept++] = list->items[i];
    list->count = n_kept;
}

int32_t interner_put(interner *t, word_span list)
{
    if (2 * t->ends.count >= t->n_slots)
        grow(t);
    uint32_t hash = hash_of(t, list);
    size_t at = hash & (t->n_slots - 1);
    for (; t->slots[at].number; at = (at + 1) & (t->n_slots - 1))
        if (t->slots[at].hash == hash && word_span_equal(interner_get(t, t->slots[at].number - 1), list))
            return t->slots[at].number - 1;
    vec_append(&t->words, list.words, list.count);
    vec_push(&t->ends, (int32_t)t->words.count);
    t->slots[at] = (struct interner_slot){hash, interner_count(t)};
    return interner_count(t) - 1;
}

void interner_free(interner *t)
{
    vec_free(&t->words);
    vec_free(&t->ends);
    free(t->slots);
}
