/* A worker's sequences, by id and in order of rank: priority, then arrival. It does not own them. */
#pragma once

#include "base/idmap.h"
#include "engine/sequence.h"

typedef VEC(sequence *) sequence_vec;

typedef struct {
    sequence_vec ranked;
    idmap by_id;
} roster;

/* The id is new. Fails when full. */
bool roster_add(roster *r, sequence *seq, error *err);
void roster_remove(roster *r, const sequence *seq);
/* Keeps its rank. The id is new. */
void roster_rename(roster *r, sequence *seq, uint64_t id);
void roster_free(roster *r);

static inline sequence *roster_find(const roster *r, uint64_t id)
{
    return idmap_get(&r->by_id, id);
}

/* While admitting in order of rank: may those behind a sequence that does not fit be tried? They may pass
 * for a while, and then the pool is left to fill up for it. Counts the refusal in `n_refused`. */
bool roster_may_pass(const sequence *refused, int *n_refused, int64_t now_ms);
