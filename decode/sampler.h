/* A request's sampling settings, and the history that its penalties need. It turns them into the rule and
 * logit edits for one draw; the draw itself is the backend's. */
#pragma once

#include "baton.pb-c.h"
#include "engine/sequence.h"

typedef struct {
    int32_t token;
    float bias;
    int32_t n_generated;
    bool in_prompt, stops;
} token_record;

typedef struct {
    sample_rule rule;
    float repetition, frequency, presence;
    int max_tokens, min_tokens;
    VEC(token_record) records; /* sorted by token: each one that an edit or a stop concerns */
} sampler;

/* Checks settings that came from outside. `s` is zeroed, and must be freed after a failure too. */
bool sampler_init(sampler *s, const Wire__Sampling *settings, const sequence *seq,
                  const sequence_rules *rules, error *err);
void sampler_free(sampler *s);

/* Counts a generated token, or with -1 takes one back. */
void sampler_count(sampler *s, int32_t token, int change);

bool sampler_stops_at(const sampler *s, int32_t token);

typedef enum { STOP_AFTER_MIN_TOKENS, STOP_NEVER, STOP_ANY_TIME } stop_policy;

/* The rule for the token after `n_generated` others. Appends its edits to the step. */
sample_rule sampler_rule(const sampler *s, int n_generated, stop_policy stops, step *next);
