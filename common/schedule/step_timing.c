#include "schedule/step_timing.h"

#include "base/macros.h"
#include "engine/step_images.h"
#include "kv/prompt_work.h"

enum { MIN_STEPS = 4, SWEEPS_PER_STEP = 8 };

static const double MEMORY = 1 - 1.0 / 512; /* the weight that earlier steps keep at each new one */
static const double FORGOTTEN = 1e-100;
static const double SHORTEST_MS = 0.001;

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
}

static double fade(double sum)
{
    return sum > FORGOTTEN ? MEMORY * sum : 0;
}

/* Coordinate descent from the last solution, with no rate below zero. A term that has not been seen for a
 * long time keeps its rate. */
static void refit(step_timing *t)
{
    for (int sweep = 0; sweep < SWEEPS_PER_STEP; sweep++) {
        for (int i = 0; i < N_STEP_TERMS; i++) {
            if (t->products[i][i] < FORGOTTEN * 1e50)
                continue;
            double unexplained = t->moments[i];
            for (int j = 0; j < N_STEP_TERMS; j++)
                unexplained -= t->products[i][j] * t->unit_ms[j];
            t->unit_ms[i] = MAX(0, t->unit_ms[i] + unexplained / t->products[i][i]);
        }
    }
}

double step_timing_expect_ms(const step_timing *timing, const step *s)
{
    double terms[N_STEP_TERMS], total_ms = 0;
    step_timing_terms(s, terms);
    for (int i = 0; i < N_STEP_TERMS; i++)
        total_ms += terms[i] * timing->unit_ms[i];
    return total_ms;
}

void step_timing_observe(step_timing *timing, const step *s)
{
    if (s->starting)
        return; /* it runs only the head */
    if (step_images_count_whole(s) || s->replays.count)
        return; /* their time would pass for that of prompts' text, or of streams */
    double terms[N_STEP_TERMS];
    step_timing_terms(s, terms);
    /* Errors count relative to the step's time, so a stall or a graph's capture hardly moves the fit. */
    for (int i = 0; i < N_STEP_TERMS; i++)
        terms[i] /= MAX(s->elapsed_ms, SHORTEST_MS);
    for (int i = 0; i < N_STEP_TERMS; i++) {
        timing->moments[i] = fade(timing->moments[i]) + terms[i];
        for (int j = 0; j < N_STEP_TERMS; j++)
            timing->products[i][j] = fade(timing->products[i][j]) + terms[i] * terms[j];
    }
    timing->n_prompt_steps += s->chunks.count > 0;
    timing->n_reply_steps += s->groups.count > 0;
    refit(timing);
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
}
