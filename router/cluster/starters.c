#include "router/cluster/starters.h"

#include "base/macros.h"
#include "rpc/rpc.h"

enum { MAX_STARTERS = 1024 };

static size_t index_of(const starters *s, uint64_t id)
{
    size_t i = 0;
    while (i < s->all.count && s->all.items[i].id != id)
        i++;
    return i;
}

void starters_free(starters *s)
{
    vec_free(&s->all);
}

void starters_hear(starters *s, uint64_t id, int64_t now_ms)
{
    size_t i = index_of(s, id);
    if (i < s->all.count)
        s->all.items[i].heard_ms = now_ms;
    else if (i < MAX_STARTERS)
        vec_push(&s->all, (starter){.id = id, .began_ms = now_ms, .heard_ms = now_ms});
}

void starters_joined(starters *s, uint64_t id)
{
    size_t i = index_of(s, id);
    if (i < s->all.count)
        vec_remove(&s->all, i);
    s->n_failures = 0;
}

void starters_tick(starters *s, int64_t now_ms)
{
    for (size_t i = s->all.count; i-- > 0;) {
        if (now_ms - s->all.items[i].heard_ms < RPC_SILENCE_MS)
            continue;
        vec_remove(&s->all, i);
        s->n_failures = MIN(s->n_failures + 1, STARTERS_MAX_FAILURES);
    }
}

bool starters_give_hope(const starters *s, int64_t now_ms)
{
    for (size_t i = 0; i < s->all.count && s->n_failures < STARTERS_MAX_FAILURES; i++)
        if (now_ms - s->all.items[i].began_ms < STARTERS_PATIENCE_MS)
            return true;
    return false;
}
