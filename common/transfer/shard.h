/* How the ranks of an owner share a page, and what passes between two that share it differently. */
#pragma once

#include "backend/ops_state.h"
#include "base/vec.h"

/* Each run of a whole cache row holds the same heads, and is cut into `n_shards` equal shares. Adjacent ranks
 * have the same shard if there are more of them. Zeros mean that every rank has whole pages.
 *
 * With shards but no runs, pages go only between owners with as many shards, unless there is a layer_split.
 */
typedef struct {
    row_columns own;                        /* this rank's share of each run */
    int n_shards, n_heads, whole_row_bytes; /* the heads of all shards together */
} row_split;

enum { MAX_STATE_RUNS = 256, MAX_SHARDS = 64, MAX_SPLIT_LAYERS = 512 };

/* Likewise for a sequence's state, which fills the last `n_pages` of a transfer. Each run of its slots has as
 * many for each of this rank's heads. Zeros mean that every rank has all of it. */
typedef struct {
    int n_shards, n_heads, n_pages, n_runs;
    struct {
        state_slots slots;
        int n_each;
    } runs[MAX_STATE_RUNS];
} state_split;

/* Where a layer's rows lie. Narrow ones share a layer of the pages, side by side. */
typedef struct {
    int table;     /* 0 for a sequence's own pages, or 1 + the part of its sliding ones */
    int layer, at; /* of the pages, and the first byte in each of its rows */
} cache_place;

/* Layers whose rows are alike. */
typedef struct {
    row_split rows;
    int first_place, n_layers;
} layer_set;

/* Where sliding layers have other heads than the rest, each number of ranks packs them in its own way.
 * Between two such packings KV goes layer by layer, and the window takes the legs of a state. Otherwise
 * zeros. */
typedef struct {
    layer_set full, sliding;
    int n_parts;
    cache_place places[MAX_SPLIT_LAYERS];
} layer_split;

/* A page's tokens in these layers, in all shards together. */
size_t layer_set_whole_bytes(const layer_set *set);

/* One layer of a page, in all shards together. */
size_t row_split_whole_piece(const row_split *split, const page_store *own);

size_t state_split_head_bytes(const state_split *split);

typedef struct {
    uint16_t index, count;
} shard;

shard shard_of_rank(int n_shards, int rank, int n_ranks);
bool shards_overlap(shard a, shard b);

/* What a rank holds. */
typedef struct {
    shard rows, state;
} rank_share;

static inline shard share_part(rank_share s, bool is_state)
{
    return is_state ? s.state : s.rows;
}

/* If not, state travels in its pages, like rows. */
static inline bool state_has_own_legs(rank_share from, rank_share to)
{
    return from.state.count != to.state.count;
}

/* The part of a transfer that goes from one rank to another: their common columns of its pages, or the state
 * of their common heads. On the wire, each of those heads counts as a page. In a leg that goes layer by
 * layer, a page on the wire is a page's tokens in each of those layers. */
typedef struct {
    bool is_state;
    size_t page_bytes;       /* on the wire */
    int n_state_pages;       /* that end the transfer's list, and do not travel as pages */
    row_columns columns;     /* of this end's rows */
    int first_head, n_heads; /* of this end's state */
    const layer_set *layers; /* or NULL */
    int n_parts;             /* with those: how many listed pages make one on the wire */
    bool is_idle;            /* another sender has the same heads, and sends them */
} leg;

typedef struct {
    const page_store *store;
    const row_split *rows;
    const state_split *state;
    const layer_split *layers;
    rank_share own;
} rank_pages;

/* False if the two have nothing in common, or if this model's heads cannot be cut as `other` says. */
bool leg_between(const rank_pages *r, rank_share other, bool receives, bool is_state, leg *out);

/* Takes the end of the transfer's list: `n_listed` pages, of which `n_sliding` are a window's parts. False if
 * those cannot hold what the leg needs. */
bool leg_close_list(leg *l, size_t n_listed, size_t n_sliding);

/* How many pages it has on the wire, if the transfer lists so many. */
size_t leg_count_pages(const leg *l, size_t n_listed);

/* A message's pages on the wire, and the transfer's list. */
typedef struct {
    const int32_t *listed;
    size_t n_listed, first;
    int count;
    void *staging;
} leg_message;

typedef VEC(pool_span) pool_span_vec;

typedef struct {
    pool_span_vec spans;
    VEC(int32_t) pages;
} leg_room;

/* How many copies make a message. */
static inline int leg_count_copies(const leg *l)
{
    return l->layers ? l->layers->n_layers : 1;
}

/* One of those. It may point into `room`. */
page_copy_op leg_copy(const rank_pages *r, const leg *l, const leg_message *m, int index, leg_room *room);
