/* One step of work, as flat data: a role plans it, the runner computes it, and the role reads the results. It
 * names sequences by id, and holds copies of what the engine needs of them. Fields marked "packed" are filled
 * in by schedule/packing.h. Results point into the runner's memory. */
#pragma once

#include "backend/ops_sample.h"
#include "base/macros.h"
#include "base/vec.h"
#include "kv/prompt_image.h"
#include "kv/sliding_rule.h"

enum {
    MAX_DRAFTS = MAX_GROUP_ROWS - 1,
    NEXT_IS_SAMPLED = -1,
    MAX_SCORED_ROWS = 512, /* prompt tokens scored in one step */
    MAX_RULE_EDITS = 2048,
    MIN_MASK_SLOTS = 2048,
};

typedef struct {
    int max_chunks, max_prompt_tokens;
    int max_groups;       /* 0 on a worker that never samples */
    int max_drawing_rows; /* of all groups together; those beyond one for each verify drafts, whoever made
                             them */
    int max_replay_rows;  /* on top of those */
    int max_context, n_state_pages;
    int prefix_rows; /* MLA expands a prefix anew for each chunk, which costs as much as so many rows
                        attending */
    sliding_rule sliding;
    bool takes_images;
    bool whole_pages;           /* chunks start on pages, and max_prompt_tokens is a multiple of them */
    bool reads_next_token;      /* the model's drafter does, for its KV */
    int min_drafts, max_drafts; /* the range of step_group.n_drafts */
    int block_rows;             /* as in drafter_spec */
} step_limits;

/* Rows of generated tokens, whether they draw or are replayed. */
static inline int step_max_decode_rows(const step_limits *limits)
{
    return limits->max_drawing_rows + limits->max_replay_rows;
}

/* The rows that a graph computes for a step of so many. */
static inline int step_padded_rows(int n_rows)
{
    int unit = n_rows <= 8 ? 1 : n_rows <= 16 ? 4 : n_rows <= 64 ? 8 : n_rows <= 512 ? 16 : 32;
    return ROUND_UP(n_rows, unit);
}

/* The size of the table that sample_rule.mask refers to. It lasts from step to step. */
static inline int step_mask_slots(const step_limits *limits)
{
    int two_steps = 2 * limits->max_drawing_rows;
    return two_steps > MIN_MASK_SLOTS ? two_steps : MIN_MASK_SLOTS;
}

/* Slots of that table whose masks have changed. */
typedef struct {
    int first, count;
} mask_slots;

/* Items of one of the step's lists. */
typedef struct {
    int first, count;
} step_span;

/* All but the id is packed. Lists of state go backwards and `state` ends where `pages` starts, as the device
 * reads them. */
typedef struct {
    uint64_t id;
    step_span pages, state;
    step_span restored, saved; /* snapshots that the state starts from and is to fill, or empty */
    step_span images;
    step_span sliding; /* in step.sliding_pages: [any, n_parts], beside its pages from `first_sliding` on */
    int first_sliding;
} step_sequence;

/* The next known tokens of a sequence. */
typedef struct {
    step_sequence seq;
    int first_position, n_tokens;

    /* Packed */
    int first_token;       /* in step.tokens, where they are followed by the next one */
    int n_before_snapshot; /* of the tokens, or 0 for none */
    bool ends_prompt;

    const bf16 *hidden; /* the result if it does: its last token's final state */
} step_chunk;

typedef VEC(step_chunk) step_chunk_vec;

/* Consecutive prompt tokens to score, each from the chunk row before it. */
typedef struct {
    uint64_t id;
    int first_row; /* among the step's prompt rows */
    int first_position, n_tokens, n_top_logprobs;
    int first_token;            /* packed: in step.tokens */
    const token_scores *scores; /* the results */
} step_scoring;

/* Adds a sequence's tokens, from one on, to a history for penalties. From 0, the history starts again. There
 * are `max_groups` histories, which last from step to step. */
typedef struct {
    uint64_t id;
    int history, first_position;
    int first_token, n_tokens, n_prompt; /* packed: in step.tokens; the first few are the prompt */
} step_tally;

/* A sequence's newest token and its drafts. */
typedef struct {
    step_sequence seq;
    int first_position, n_rows;
    int32_t tokens[MAX_GROUP_ROWS];
    int32_t next_token; /* NEXT_IS_SAMPLED, unless a reply starts again and its first token is known */
    int first_rule;     /* in step.rules */
    int n_drafts;       /* for the model's drafter to make */
    int draft_limit;    /* drafting writes only positions below this */

    /* Results: each row's draw, and the drafts that follow the last accepted row's draw. */
    const int32_t *sampled;
    const token_scores *scores;
    int32_t drafts[MAX_DRAFTS];
    float draft_logprobs[MAX_DRAFTS]; /* each under the drafter, given those before it */
} step_group;

typedef struct {
    /* Draws first tokens. Each group is one row at its prompt's last position, and starts from its row of
     * `hidden` instead of the main layers, wherever that was computed. There are no chunks or
     * replays. */
    bool starting;
    step_chunk_vec chunks;
    VEC(step_group) groups;
    VEC(sample_rule) rules; /* one for each row of the groups, in their order */

    /* Generated tokens whose KV is computed again, without the head. They go through decode attention. */
    step_chunk_vec replays;

    VEC(step_tally) tallies;
    VEC(logit_edit) edits; /* at most MAX_RULE_EDITS for each row */
    VEC(step_scoring) scorings;

    /* Packed */
    VEC(int32_t) pages, sliding_pages, tokens;
    prompt_image_vec images; /* their pixels are lent until the step is submitted */
    VEC(bf16) hidden;

    /* If so, its rules are not final until the main layers are submitted. Each may then get its `mask` and
     * `forced`, with at most one new mask for each row. */
    bool restricts_draws;
    VEC(mask_slots) new_masks;
    const uint32_t *masks; /* the whole table; needed only with new masks */

    double elapsed_ms;    /* a result, from whoever has the step run */
    bool recorded_graphs; /* a result: it took longer than the same step will again */
    /* A result: the keys that its replies did not read again, being in a prefix that another has too. It
     * outlasts step_clear, as a guess at the next step's. */
    int64_t n_shared_keys;
} step;

static inline void step_add_mask(step *s, int slot, const uint32_t *table)
{
    mask_slots *last = s->new_masks.count ? &s->new_masks.items[s->new_masks.count - 1] : NULL;
    s->masks = table;
    if (last && last->first + last->count == slot)
        last->count++;
    else
        vec_push(&s->new_masks, (mask_slots){slot, 1});
}

static inline prompt_image_vec step_images_of(const step *s, const step_sequence *seq)
{
    size_t count = seq->images.count;
    return (prompt_image_vec){.items = count ? s->images.items + seq->images.first : NULL, .count = count};
}

static inline int step_count_tokens(const step_chunk_vec *chunks)
{
    int n_tokens = 0;
    for (size_t i = 0; i < chunks->count; i++)
        n_tokens += chunks->items[i].n_tokens;
    return n_tokens;
}

static inline int step_decode_rows(const step *s)
{
    return (int)s->rules.count + step_count_tokens(&s->replays);
}

static inline bool step_is_empty(const step *s)
{
    return !s->chunks.count && !s->groups.count && !s->replays.count;
}

static inline void step_clear(step *s)
{
    s->starting = false;
    s->restricts_draws = false;
    s->chunks.count = s->groups.count = s->edits.count = s->scorings.count = s->new_masks.count = 0;
    s->rules.count = s->replays.count = s->tallies.count = 0;
    s->pages.count = s->sliding_pages.count = s->tokens.count = s->images.count = s->hidden.count = 0;
}

static inline void step_free(step *s)
{
    vec_free(&s->chunks);
    vec_free(&s->groups);
    vec_free(&s->rules);
    vec_free(&s->replays);
    vec_free(&s->tallies);
    vec_free(&s->edits);
    vec_free(&s->scorings);
    vec_free(&s->pages);
    vec_free(&s->sliding_pages);
    vec_free(&s->tokens);
    vec_free(&s->images);
    vec_free(&s->hidden);
    vec_free(&s->new_masks);
}
