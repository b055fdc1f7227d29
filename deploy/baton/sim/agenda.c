#include "deploy/baton/sim/agenda.h"

#include "base/macros.h"

static bool precedes(const appointment *a, const appointment *b)
{
    return a->time_ms != b->time_ms ? a->time_ms < b->time_ms : a->order < b->order;
}

void agenda_add(agenda *a, double time_ms, void (*happen)(void *context), void *context)
{
    appointment added = {MAX(time_ms, a->now_ms), a->n_added++, happen, context};
    size_t at = a->heap.count;
    vec_push(&a->heap, added);
    for (; at && precedes(&added, &a->heap.items[(at - 1) / 2]); at = (at - 1) / 2)
        a->heap.items[at] = a->heap.items[(at - 1) / 2];
    a->heap.items[at] = added;
}

bool agenda_advance(agenda *a)
{
    if (!a->heap.count)
        return false;
    appointment *heap = a->heap.items, next = heap[0], last = heap[--a->heap.count];
    size_t at = 0;
    for (size_t child = 1; child < a->heap.count; at = child, child = 2 * at + 1) {
        child += child + 1 < a->heap.count && precedes(&heap[child + 1], &heap[child]);
        if (!precedes(&heap[child], &last))
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    a->now_ms = next.time_ms;
    next.happen(next.context);
    return true;
}

void agenda_free(agenda *a)
{
    vec_free(&a->heap);
}
