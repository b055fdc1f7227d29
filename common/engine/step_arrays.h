/* A step as the device sees it: one block of inputs to upload and one of results to download. Offsets
 * depend on the shape alone, so a graph recorded for a shape reads the right places on every replay. */
#pragma once

#include "engine/step.h"

typedef struct {
    bool starting;
    int n_groups;        /* with padding */
    int n_replay_groups; /* which follow those, and draw nothing */
    int group_rows, n_drafts;
    int n_chunks, n_prompt_rows;
    bool has_shifts;
    int n_features;          /* rows of image features, or 0 */
    int n_restored, n_saved; /* pages of state, copied before the step and after it */
} step_shape;

typedef struct {
    sample_rule *rules;                                 /* [drawing rows]; first, since they may go late */
    prompt_chunk *chunks;                               /* [n_chunks] */
    int32_t *tokens, *next_tokens, *positions, *tables; /* [all rows] */
    int32_t *group_tables, *draft_limits;               /* [n_groups] */
    int32_t *shifts, *group_shifts;                     /* as in rope_angles_op, or NULL */
    int32_t *own_features, *next_features, *added_features; /* as in batch_images */
    int32_t *copied_from, *copied_to;                       /* [n_restored | n_saved] */
    int32_t *pages;                                         /* last, since its length varies */
    size_t rule_bytes, fixed_bytes;
} step_inputs;

typedef struct {
    token_scores *scores; /* [drawing rows] */
    int32_t *sampled;     /* [drawing rows] */
    int32_t *drafts;      /* [n_drafts, n_groups] */
    size_t bytes;
} step_results;

static inline int step_shape_drawing_rows(const step_shape *shape)
{
    return shape->n_groups * shape->group_rows;
}

static inline int step_shape_decode_rows(const step_shape *shape)
{
    return (shape->n_groups + shape->n_replay_groups) * shape->group_rows;
}

static inline bool step_shape_only_draws(const step_shape *shape)
{
    return !shape->n_chunks && !shape->n_replay_groups;
}

/* With a NULL block, only the size is of use. */
step_inputs step_inputs_at(void *block, const step_shape *shape);
step_results step_results_at(void *block, const step_shape *shape);

/* Rewrites every input but the three lists of features, padding included. Returns the bytes of the block in
 * use. */
size_t step_inputs_fill(const step_inputs *in, const step_shape *shape, const step *s);

/* Rewrites the rules alone. */
void step_inputs_fill_rules(const step_inputs *in, const step_shape *shape, const step *s);

/* Points the groups at their results. */
void step_results_read(const step_results *results, const step_shape *shape, step *s);
