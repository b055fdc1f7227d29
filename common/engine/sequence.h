/* A request's tokens and the pages that hold their KV, on either role. Scheduler thread only. */
#pragma once

#include "base/error.h"
#include "cache/page_key.h"
#include "cache/page_pool.h"
#include "engine/step.h"

struct sequence {
    uint64_t id;
    uint32_t link;    /* the router that asked */
    int64_t priority; /* lower goes first */
    int64_t arrival_ms;

    token_vec tokens; /* the prompt, then generated tokens */
    int n_prompt;
    int n_computed; /* leading positions whose KV is in `pages` */
    int n_cached;   /* prompt tokens among those that came from the prefix cache */
    VEC(int32_t) pages;

    digest *keys; /* of the prompt's shareable pages; none with the prefix cache off */
    int n_keys, n_published;
    bool keeps_private; /* looks pages up, but offers none */
    bool imported;      /* another worker computes the prompt */

    bf16 *hidden; /* the last prompt token's final state, once n_computed reaches n_prompt */
};

/* How sequences are made on one worker. */
typedef struct {
    int width, vocab, max_context;
    bool prefix_cache, drafting;
} sequence_rules;

/* Fills in the tokens and keys of a zeroed sequence, after checking a prompt that came from outside. */
bool sequence_init(sequence *seq, const sequence_rules *rules, const int32_t *prompt, size_t n_prompt,
                   const void *key_root, size_t root_bytes, error *err);

/* Also releases its pages. */
void sequence_destroy(sequence *seq, page_pool *pool);

bool sequence_tokens_valid(const sequence_rules *rules, const int32_t *tokens, size_t count, error *err);

/* Takes cached pages, and fresh ones for the rest of its tokens, if that leaves `n_spare` available. Else
 * it takes nothing. */
bool sequence_admit(sequence *seq, page_pool *pool, int n_spare);

/* Makes sure of pages for `n_positions`; false if the pool is short. */
bool sequence_grow(sequence *seq, page_pool *pool, int n_positions);

/* Skips ahead over pages that others have published since. */
void sequence_adopt_cached(sequence *seq, page_pool *pool);

/* Records that `n_computed` positions are in the pages, and publishes the prompt pages now complete. */
void sequence_advance(sequence *seq, page_pool *pool, int n_computed);

/* Its KV may be bad, so no later sequence is to find any of it. */
void sequence_withdraw(const sequence *seq, page_pool *pool);

/* Gives all pages back; the tokens stay, so it can be admitted again. */
void sequence_evict(sequence *seq, page_pool *pool);
