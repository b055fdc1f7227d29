/* A request's tokens and the pages that hold their KV, on either role. Scheduler thread only. */
#pragma once

#include "base/error.h"
#include "engine/images.h"
#include "engine/step.h"
#include "kv/fetch.h"
#include "kv/page_key.h"
#include "kv/page_pool.h"
#include "kv/peer_offer.h"

/* What some models carry from token to token besides KV rows, in pages of the same pool. It is overwritten as
 * the sequence grows, so a prefix hit needs a snapshot of it too. */
typedef struct {
    int n_pages; /* 0 in other models */
    page_vec pages;
    page_vec restored; /* if not empty, the next step starts from these */
    page_vec saved;    /* if not empty, it is to leave a snapshot in these, */
    int saved_after;   /* of the state after so many of the prompt's pages */
    int branch;        /* prompt pages that were cached without a snapshot, so that one is wanted there */
} sequence_state;

/* The rows of its sliding layers, as schedule/sliding.h keeps them. */
typedef struct {
    sliding_rule rule;
    page_vec pages; /* [any, n_parts], for the sequence's own pages from `first` on */
    int first, n_published;
    int hit; /* the pages after which it last resumed from the cache */
} sliding_pages;

/* Its read of the disk, as in schedule/hedging.h. Zeros for none. */
typedef struct {
    int n_far;              /* the tokens of the hit that it hopes for */
    fetch *fetch;           /* while the disk delivers */
    int64_t brief_until_ms; /* its chunks are kept short until then, */
    int n_most_tokens;      /* to so many, if not 0 */
} sequence_hedge;

/* What decides who waits, as in schedule/roster.h. Of the first two numbers, lower goes first. */
typedef struct {
    uint64_t tenant;
    int precedence;
    int64_t priority;

    /* The roster's, while there are several tenants */
    int64_t share_before, share_after; /* of the worker, that its tenant takes without it and with it */
    uint64_t turn;                     /* its tenant's, for admission */
    uint64_t lot;                      /* its tenant's, for this step's prompt tokens */
    bool was_refused;                  /* since it was last admitted */
    int64_t patient_until_ms;
} sequence_standing;

typedef struct {
    uint64_t id;
    uint32_t link; /* the router that asked */
    sequence_standing standing;
    int64_t arrival_ms;

    token_vec tokens; /* the prompt, then generated tokens */
    int n_prompt;
    int n_computed; /* leading positions whose KV is in `pages` */
    int n_cached;   /* prompt tokens among those that came from the prefix cache */
    page_vec pages;
    sequence_state state;
    sliding_pages sliding;
    prompt_image_vec images;

    digest *keys; /* of the prompt's shareable pages; none with the prefix cache off */
    int n_keys, n_published;
    int n_reply_keys; /* after those, of pages with generated tokens that may be shared too */
    int n_barred;     /* trailing keys whose pages it must compute, cached or not */
    bool imported;    /* another worker computes the prompt */

    digest_vec parked; /* the keys of all its pages, while it waits without them; see decode/parking.h */
    fetch *fetch;      /* of its hit, before it is admitted; see schedule/fetching.h */
    int n_promised;    /* pages that are kept for the rest of it meanwhile, or that its hedge must get back */
    peer_offer offer;  /* of a longer hit, which is tried once */
    sequence_hedge hedge;

    bf16 *hidden; /* the last prompt token's final state, once n_computed reaches n_prompt */
} sequence;

/* How sequences are made on one worker. */
typedef struct {
    int width, vocab, max_context; /* `width` is that of `hidden` */
    bool prefix_cache;
    bool keys_next_token; /* as in page_key_chain */
    int n_state_pages;
    sliding_rule sliding;
    image_rules images;
    int replies_cached_from; /* the position from which generated rows have a prompt's bits; 0 for none */
} sequence_rules;

/* Fills in the tokens and keys of a sequence that has only its images, if any, after checking a prompt that
 * came from outside. */
bool sequence_init(sequence *seq, const sequence_rules *rules, const int32_t *prompt, size_t n_prompt,
                   const void *key_root, size_t root_bytes, error *err);

/* Also releases its pages. */
void sequence_destroy(sequence *seq, page_pool *pool);

bool sequence_tokens_valid(const sequence_rules *rules, const int32_t *tokens, size_t count, error *err);

/* The leading prompt tokens that the cache would spare it from computing. */
int sequence_count_cached(const sequence *seq, const page_pool *pool);

/* Appends the keys of all that its longest hit needs beyond what it has computed, were the pool to have what
 * `in` has. Returns that hit's tokens. */
int sequence_list_hit(const sequence *seq, const page_pool *pool, key_finder in, digest_vec *keys);

/* Before it is seated. It will leave a snapshot or a window where it parts from what `in` has, though the
 * pool may have lost those pages. */
void sequence_find_branch(sequence *seq, key_finder in);

/* Takes cached pages, and fresh ones for the rest of its tokens and its state, if that leaves `n_spare`
 * available. Else it takes nothing. One that is `imported` needs no snapshot. */
bool sequence_admit(sequence *seq, page_pool *pool, int n_spare);

/* Of those that hold a row for each of its tokens. */
int sequence_pages_missing(const sequence *seq);

/* Makes sure of pages for `n_positions`, of which sliding layers get only those of the next few. False if the
 * pool is short. */
bool sequence_grow(sequence *seq, page_pool *pool, int n_positions);

/* Skips ahead over pages that others have published since. */
void sequence_adopt_cached(sequence *seq, page_pool *pool);

/* Returns how many of the next `n_tokens` to compute now: a chunk makes at most one snapshot, and ends
 * where sliding layers run out of pages. It may be none. */
int sequence_plan_chunk(sequence *seq, page_pool *pool, int n_tokens);

/* How many of the next `n_tokens` come before the planned snapshot; 0 if they do not make it. */
int sequence_tokens_to_snapshot(const sequence *seq, int n_tokens);

/* The pages of a transfer: those from `first_page` up to `end_page`, the window that ends there, and the
 * state. */
page_vec sequence_list_pages(const sequence *seq, int first_page, int end_page);

/* Records that `n_computed` positions are in the pages, and publishes the prompt pages now complete. */
void sequence_advance(sequence *seq, page_pool *pool, int n_computed);

/* Whether what it needs of earlier tokens is overwritten or given back, so that it cannot move from one. */
static inline bool sequence_forgets(const sequence *seq)
{
    return seq->state.n_pages || seq->sliding.rule.n_parts;
}

static inline int sequence_count_pages(const sequence *seq)
{
    return (int)(seq->pages.count + seq->sliding.pages.count + seq->state.pages.count);
}

/* Along a prompt, how many pages apart the cache keeps something of `n_pages` from which to resume. */
int sequence_resume_period(int n_pages);

/* Its KV may be bad, so no later sequence is to find any of it. */
void sequence_withdraw(const sequence *seq, page_pool *pool);

/* Gives all pages back; the tokens stay, so it can be admitted again. */
void sequence_evict(sequence *seq, page_pool *pool);
