#include "schedule/roster.h"

enum {
    MAX_SEQUENCES = 1 << 16,
    PATIENCE_MS = 2000,
    MAX_REFUSALS = 8, /* bounds the work of one round of admission */
};

bool roster_add(roster *r, sequence *seq, error *err)
{
    CHECK(!roster_find(r, seq->id));
    if (r->ranked.count >= MAX_SEQUENCES)
        return FAIL(err, "this worker has %d requests already", MAX_SEQUENCES);
    idmap_put(&r->by_id, seq->id, seq);
    size_t at = r->ranked.count;
    vec_push(&r->ranked, seq);
    for (; at > 0 && r->ranked.items[at - 1]->priority > seq->priority; at--)
        r->ranked.items[at] = r->ranked.items[at - 1];
    r->ranked.items[at] = seq;
    return true;
}

void roster_remove(roster *r, const sequence *seq)
{
    CHECK(idmap_remove(&r->by_id, seq->id) == seq);
    size_t at = 0;
    while (r->ranked.items[at] != seq)
        at++;
    vec_remove(&r->ranked, at);
}

void roster_rename(roster *r, sequence *seq, uint64_t id)
{
    CHECK(!roster_find(r, id) && idmap_remove(&r->by_id, seq->id) == seq);
    seq->id = id;
    idmap_put(&r->by_id, id, seq);
}

void roster_free(roster *r)
{
    vec_free(&r->ranked);
    idmap_free(&r->by_id);
}

bool roster_may_pass(const sequence *refused, int *n_refused, int64_t now_ms)
{
    return ++*n_refused < MAX_REFUSALS && now_ms - refused->arrival_ms < PATIENCE_MS;
}
