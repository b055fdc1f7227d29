/* What this folder's files share: record.c counts, and the others read. */
#pragma once

#include <sys/queue.h>

#include "engine/step.h"
#include "router/metrics/exposition.h"
#include "router/metrics/history.h"
#include "router/metrics/metrics.h"
#include "router/metrics/record.h"

struct metrics {
    metrics_config config;
    int64_t started_s;

    TAILQ_HEAD(, request_record) live; /* oldest first */
    int64_t in_stage[N_STAGES];        /* choices; a request that is being read counts once */

    uint64_t outcomes[N_OUTCOMES], finishes[N_FINISHES], failovers[N_RETRY_CAUSES];
    uint64_t prompt_tokens, generated_tokens;
    uint64_t queried_tokens, hit_tokens, predicted_tokens, overpredicted_tokens;
    uint64_t n_draft_steps, accepted_drafts, rejected_drafts, accepted_at[MAX_DRAFTS];
    uint64_t n_transfers, n_dropped_lines;

    histogram first_token, token_gap, time_per_token, total_time;
    histogram queue_time, inference_time, prefill_time, decode_time;
    histogram prompt_length, reply_length, stage_time[N_STAGES];

    history history;
    buf line;
};

/* Appends the JSON list of the oldest requests that have not ended. */
void records_write_live(const metrics *m, const tenant *viewer, int64_t now_us, buf *out);

void scrape_requests(const metrics *m, exposition *e);
void scrape_workers(const cluster *c, exposition *e);
