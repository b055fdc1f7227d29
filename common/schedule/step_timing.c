#include "schedule/step_timing.h"

#include <math.h>

#include "base/macros.h"
#include "engine/step_images.h"
#include "kv/prompt_work.h"
#include "schedule/running_fit.h"

enum { MIN_STEPS = 4 };

void step_timing_terms(const step *s, double terms[N_STEP_TERMS])
{
    memset(terms, 0, N_STEP_TERMS * sizeof *terms);
    terms[TERM_STEP] = 1;
    for (size_t i = 0; i < s->chunks.count; i++) {
        const step_chunk *chunk = &s->chunks.items[i];
        prompt_work work =
            prompt_work_between(chunk->first_position, chunk->first_position + chunk->n_tokens);
        terms[TERM_TOKEN] += (double)work.tokens;
        terms[TERM_ATTENDED] += (double)work.attended;
        terms[TERM_PREFIX] += chunk->first_position;
    }
    terms[TERM_STREAM] = (double)s->groups.count;
    for (size_t i = 0; i < s->groups.count; i++)
        terms[TERM_CONTEXT] += s->groups.items[i].first_position;
    terms[TERM_SHARED] = MIN(terms[TERM_CONTEXT], (double)s->n_shared_keys);
    terms[TERM_CONTEXT] -= terms[TERM_SHARED];
}

double step_timing_expect_ms(const step_timing *timing, const step *s)
{
    double terms[N_STEP_TERMS], total_ms = 0;
    step_timing_terms(s, terms);
    for (int i = 0; i < N_STEP_TERMS; i++)
        total_ms += terms[i] * timing->unit_ms[i];
    return total_ms;
}

bool step_timing_can_learn(const step *s)
{
    return !s->starting && !s->recorded_graphs && !step_images_count_whole(s) && !s->replays.count;
}

void step_timing_observe(step_timing *timing, const step *s)
{
    if (!step_timing_can_learn(s))
        return;
    double terms[N_STEP_TERMS];
    step_timing_terms(s, terms);
    if (terms[TERM_TOKEN] > 0)
        timing->least_token_ms = MIN(s->elapsed_ms / terms[TERM_TOKEN],
                                     timing->n_prompt_steps ? timing->least_token_ms : INFINITY);
    running_fit fit = {.n_terms = N_STEP_TERMS,
                       .first_shrunk = N_STEP_TERMS,
                       .products = timing->products,
                       .moments = timing->moments,
                       .unit_ms = timing->unit_ms};
    running_fit_add(fit, terms, s->elapsed_ms);
    timing->n_prompt_steps += s->chunks.count > 0;
    timing->n_reply_steps += s->groups.count > 0;
    timing->n_sharing_steps += s->n_shared_keys > 0;
}

void step_timing_get_rates(const step_timing *timing, int chunk_tokens, Wire__Rates *rates)
{
    const double *unit_ms = timing->unit_ms;
    if (timing->n_prompt_steps >= MIN_STEPS) {
        rates->token_ms = (float)(unit_ms[TERM_TOKEN] + unit_ms[TERM_STEP] / chunk_tokens);
        rates->attended_ms = (float)(unit_ms[TERM_ATTENDED] + unit_ms[TERM_PREFIX] / chunk_tokens);
        rates->prefix_ms = (float)unit_ms[TERM_PREFIX];
    }
    if (timing->n_reply_steps >= MIN_STEPS) {
        /* Until batches of different sizes have run, a stream may seem free. It never is. */
        rates->step_ms = (float)unit_ms[TERM_STEP];
        rates->stream_ms = (float)MAX(unit_ms[TERM_STREAM], unit_ms[TERM_STEP] / 1024);
        rates->context_ms = (float)unit_ms[TERM_CONTEXT];
    }
    if (timing->n_sharing_steps >= MIN_STEPS)
        rates->sharing_ms = (float)MAX(0, unit_ms[TERM_CONTEXT] - unit_ms[TERM_SHARED]);
}
