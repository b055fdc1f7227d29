/* What a run has measured. Times and tokens are those of the requests that succeeded. */
#pragma once

#include "deploy/baton/bench/reply.h"
#include "deploy/baton/trace/summary.h"

enum { HTTP_TOO_MANY_REQUESTS = 429 };

typedef struct {
    char name[16]; /* such as "http_503" or "timeout" */
    int64_t count;
    error first;
} failure_count;

/* Set the limits, and leave the rest zero. */
typedef struct {
    double slo_ttft_ms, slo_tpot_ms; /* 0 for none */

    int64_t n_planned;
    int64_t n_succeeded, n_rejected, n_failed; /* a 429 is rejected, not failed */
    int64_t n_good;                            /* succeeded within the limits */
    int64_t n_short;                           /* succeeded with fewer tokens than were asked for */
    VEC(failure_count) causes;                 /* of the failed */

    int64_t n_prompt_tokens, n_output_tokens, n_cached_tokens, n_accepted_drafts, n_rejected_drafts;
    bool knows_cached;
    sample_vec ttft_ms, tpot_ms, end_to_end_ms;

    /* Of the load generator itself, over all requests */
    sample_vec send_delay_ms;
    int64_t n_chunks, peak_streams;
    double duration_s, cpu_s;
    bool interrupted;
} tally;

/* Times count from `due_us`, on the reply's clock. */
void tally_success(tally *t, const reply *r, int64_t due_us, int n_output_asked);

/* Returns the cause if this is its first failure, else NULL. */
const failure_count *tally_failure(tally *t, failure kind, int http_status, const error *why);

void tally_free(tally *t);
