#include "deploy/baton/bench/tally.h"

#include <stdio.h>

#include "base/macros.h"

static const char *const NAMES[] = {
    [FAILURE_UNREACHABLE] = "unreachable", [FAILURE_TIMEOUT] = "timeout",     [FAILURE_BROKEN] = "broken",
    [FAILURE_ERROR_EVENT] = "error_event", [FAILURE_MALFORMED] = "malformed", [FAILURE_NO_USAGE] = "no_usage",
};

static bool is_within(double value_ms, double limit_ms)
{
    return limit_ms == 0 || value_ms <= limit_ms;
}

static void add_usage(tally *t, const usage *u)
{
    t->n_prompt_tokens += u->n_prompt;
    t->n_output_tokens += u->n_output;
    /* Some servers leave the field out when it is 0. */
    t->knows_cached |= u->n_cached >= 0;
    t->n_cached_tokens += MAX(u->n_cached, 0);
    if (u->n_accepted >= 0 && u->n_rejected >= 0) {
        t->n_accepted_drafts += u->n_accepted;
        t->n_rejected_drafts += u->n_rejected;
    }
}

void tally_success(tally *t, const reply *r, int64_t due_us, int n_output_asked)
{
    double ttft_ms = (double)(r->first_output_us - due_us) / 1000, tpot_ms = 0;
    double end_to_end_ms = (double)(r->last_chunk_us - due_us) / 1000;
    vec_push(&t->ttft_ms, ttft_ms);
    vec_push(&t->end_to_end_ms, end_to_end_ms);
    if (r->usage.n_output > 1) {
        tpot_ms = (end_to_end_ms - ttft_ms) / (r->usage.n_output - 1);
        vec_push(&t->tpot_ms, tpot_ms);
    }
    t->n_succeeded++;
    t->n_good += is_within(ttft_ms, t->slo_ttft_ms) && is_within(tpot_ms, t->slo_tpot_ms);
    t->n_short += r->usage.n_output < n_output_asked;
    add_usage(t, &r->usage);
}

const failure_count *tally_failure(tally *t, failure kind, int http_status, const error *why)
{
    CHECK(kind != FAILURE_NONE);
    if (kind == FAILURE_STATUS && http_status == HTTP_TOO_MANY_REQUESTS) {
        t->n_rejected++;
        return NULL;
    }
    t->n_failed++;
    failure_count cause = {.count = 1, .first = *why};
    if (kind == FAILURE_STATUS)
        snprintf(cause.name, sizeof cause.name, "http_%d", http_status);
    else
        snprintf(cause.name, sizeof cause.name, "%s", NAMES[kind]);
    for (size_t i = 0; i < t->causes.count; i++) {
        if (strcmp(t->causes.items[i].name, cause.name) == 0) {
            t->causes.items[i].count++;
            return NULL;
        }
    }
    vec_push(&t->causes, cause);
    return &t->causes.items[t->causes.count - 1];
}

void tally_free(tally *t)
{
    vec_free(&t->causes);
    vec_free(&t->ttft_ms);
    vec_free(&t->tpot_ms);
    vec_free(&t->end_to_end_ms);
    vec_free(&t->send_delay_ms);
}
