/* Learns what steps take on this worker: a running least-squares fit of their times to their sizes. */
#pragma once

#include "baton.pb-c.h"
#include "engine/step.h"

/* As in Rates; a token of context counts as one or the other of the last two. Where steps do not tell two
 * terms apart, the fit favours the earlier. */
enum {
    TERM_TOKEN,
    TERM_STEP,
    TERM_ATTENDED,
    TERM_STREAM,
    TERM_PREFIX,
    TERM_CONTEXT,
    TERM_SHARED,
    N_STEP_TERMS
};

/* A zeroed one knows nothing. */
typedef struct {
    double products[N_STEP_TERMS * N_STEP_TERMS], moments[N_STEP_TERMS]; /* as in running_fit */
    double unit_ms[N_STEP_TERMS];
    double
        least_token_ms; /* of any step, for each of its prompt tokens; a rough rate until the fit has one */
    uint64_t n_prompt_steps, n_reply_steps, n_sharing_steps;
} step_timing;

/* How many units of each term a step has. */
void step_timing_terms(const step *s, double terms[N_STEP_TERMS]);

double step_timing_expect_ms(const step_timing *timing, const step *s);

/* Not from a step that runs only the head or records graphs, nor from images and replays, whose time would
 * pass for that of prompts' text or of streams. */
bool step_timing_can_learn(const step *s);

void step_timing_observe(step_timing *timing, const step *s);

/* Sets all rates but page_ms, as they are for prompts that go in chunks of `chunk_tokens`. */
void step_timing_get_rates(const step_timing *timing, int chunk_tokens, Wire__Rates *rates);
