/* A model's weights and working memory on one backend, and its forward passes. All passes are queued on
 * the backend, and can be recorded in a graph. Engine thread only. */
#pragma once

#include "backend/backend.h"
#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"
#include "group/exchange.h"
#include "model/cache_plan.h"
#include "model/drafters/drafter.h"

typedef struct {
    const model_config *config;
    const safetensors *files; /* NULL for seeded random weights; may be closed once the model is open */
    drafter_spec drafter;
    bool samples; /* load the head */
    bool fp8_kv;
    int max_rows, max_decode_rows, max_head_rows, max_context;
    int rank, n_ranks;   /* 0 and 0 also stand for one */
    collectives *ranks;  /* NULL with one, and for measuring */
    int owner, n_owners; /* likewise, in its group */
    exchange *exchange;
    int n_spare_experts; /* in each layer of an owner */
    guest_limits guests;
} model_spec;

/* What stands for the embeddings of a pass's image tokens. Each list is [n_rows] of rows of `features`. */
typedef struct {
    const bf16 *features; /* [1 + n_deepstack, plane_items], or NULL; row 0 of each is zeros */
    size_t plane_items;
    const int32_t *own, *next; /* for a row's token, and for the one after it; negative for text */
    const int32_t *added;      /* as `own`, but 0 for text */
} batch_images;

/* The tables of the sliding layers' pages, in the place of the batch's own. Each part has its `pages`. */
typedef struct {
    const int32_t *tables, *pages; /* [n_rows], and [n_parts, part_stride] */
    int part_stride;
    const prompt_chunk *chunks, *host_chunks;
} batch_sliding;

/* Of a block drafter's pass, in which each group is a block whose rows all see each other. NULL in others. */
typedef struct {
    const int32_t *last_rows, *last_positions, *ends; /* as in block_inputs */
    const int32_t *tables;                            /* of each block */
} batch_blocks;

/* The rows of one pass: generated tokens first, in groups, then prompt tokens, in chunks. The role of a
 * row selects its attention and nothing else. */
struct batch {
    const int32_t *positions, *tables, *pages; /* as in paged_kv */
    int n_decode_rows;
    decode_groups groups;
    int n_prompt_rows, n_chunks;
    const prompt_chunk *chunks, *host_chunks; /* their rows count from the first prompt row */
    const int32_t *shifts;                    /* as in rope_angles_op */
    batch_blocks blocks;
    const state_snapshot *snapshots; /* one for each chunk, or NULL */
    batch_images images;
    batch_sliding sliding;
};

/* Whether a prompt's chunks must start at the start of a page. */
bool model_needs_whole_pages(const model_config *config);

/* The position from which prompt and generated tokens take the same operations in every layer, or 0. */
int model_roles_agree_from(const model_config *config);

typedef struct {
    size_t bytes; /* weights and working memory */
    cache_plan cache;
} model_size;

/* Of a model in a group. */
expert_homes model_expert_homes(const model_spec *spec);

/* Whether the model can be shared between so many. */
bool model_check_ranks(const model_config *config, int n_ranks, error *err);

/* Checks every tensor's name and shape, and adds up the device memory needed, without taking any. */
bool model_measure(const model_spec *spec, model_size *size, error *err);

model *model_open(backend *b, const model_spec *spec, error *err);
void model_close(model *m);

void model_use_pages(model *m, const page_store *store);

/* Queued: page to[i] becomes a copy of page from[i]. The lists are on the device. */
void model_copy_pages(const model *m, const int32_t *from, const int32_t *to, int n_pages);

/* [max_rows, model_hidden_width]: the state after the final norm, and then what the drafter adds. Every
 * pass ends here, and the head reads it. */
bf16 *model_hidden(const model *m);
int model_hidden_width(const model *m);

/* [max_head_rows, *stride], on the first rank */
float *model_logits(const model *m, int *stride);

/* Queued: device memory, from the leader to its other ranks. */
void model_broadcast(const model *m, void *data, size_t bytes);

void model_forward(model *m, const batch *rows, const int32_t *tokens);

/* Fills the first rows of the logits, from the hidden rows that start at `first_row`. */
void model_head(model *m, int first_row, int n_rows);

/* Applies the head to consecutive rows of the hidden state and draws, in pieces that the logits have room
 * for. It fills in what `op` says of the logits. Every rank takes part, but only the first draws.
 */
void model_draw(model *m, int first_row, sample_op op);

const drafter_spec *model_drafter(const model *m);

/* As in drafter_type. */
void model_store_draft_kv(model *m, const batch *rows, const int32_t *next_tokens);
void model_draft(model *m, const draft_pass *pass);
