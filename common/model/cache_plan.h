/* How one rank's pages are laid out, from what each layer declares that it keeps. The pool and the transfer
 * see only its sizes. */
#pragma once

#include "backend/ops_state.h"
#include "kv/sliding_rule.h"
#include "transfer/shard.h"

/* What a layer keeps for all its tokens. Zeros if it has only state, which it takes while it loads, in slots
 * that must fit the pieces. */
typedef struct {
    int row_bytes;    /* for each token, in a layer of the pages that it has to itself */
    int window;       /* or 0: only so many of the latest rows are read */
    row_split split;  /* of those rows between ranks */
    int packed_bytes; /* instead: in each page, beside those of the other layers */
} layer_cache;

typedef struct {
    int n_layers, piece_bytes; /* a page is a piece in each of so many layers */
    row_split split;
    layer_split layers;
    sliding_rule sliding;

    /* Taken so far by the blocks that have loaded. */
    int token_bytes;    /* of a piece, for packed rows */
    size_t state_bytes; /* of a sequence's state, with the unused ends of its pieces */
    state_split state;  /* without its `n_pages` */
} cache_plan;

/* Fills in a place for each layer. `n_ranks` share attention out. */
cache_plan cache_plan_make(const layer_cache *layers, int n_layers, int n_ranks, cache_place *places);

/* Adds layers to the pages, for rows that fit the pieces as they are, and returns the first. `rows` says how
 * `n_ranks` share them. */
int cache_plan_add_layers(cache_plan *plan, int count, const layer_cache *rows, int n_ranks);

/* Takes `count` slots of every sequence's state. A slot is no larger than a piece. */
state_slots cache_plan_take_state(cache_plan *plan, int count, int slot_bytes);

size_t cache_plan_page_bytes(const cache_plan *plan);

/* That each sequence has besides those of its tokens. */
int cache_plan_state_pages(const cache_plan *plan);

/* Without `base` and `n_pages`, which are for the caller to fill in. */
page_store cache_plan_store(const cache_plan *plan);
