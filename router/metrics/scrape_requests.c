/* The metrics of this router's own requests, which add up over routers. Names are a promise to operators. */
#include "router/metrics/state.h"

static const char *const CAUSE_NAMES[N_RETRY_CAUSES] = {"worker_lost", "transfer_failed", "other"};

static void count(exposition *e, const char *name, uint64_t value, const char *help)
{
    exposition_counter(e, name, (double)value, help);
}

static void counts_by(exposition *e, const char *label, const char *const *names, const uint64_t *values,
                      int n)
{
    for (int i = 0; i < n; i++) {
        exposition_label(e, label, names[i]);
        exposition_sample(e, (double)values[i]);
    }
}

static void spread(exposition *e, const char *name, const histogram *h, const char *help)
{
    exposition_family(e, name, "histogram", help);
    exposition_histogram(e, h);
}

static void scrape_traffic(const metrics *m, exposition *e)
{
    const int64_t *in = m->in_stage;
    exposition_gauge(e, "vllm:num_requests_waiting", (double)in[STAGE_QUEUE],
                     "Sequences whose prompt no worker has begun.");
    exposition_gauge(e, "vllm:num_requests_running",
                     (double)(in[STAGE_PREFILL] + in[STAGE_TRANSFER] + in[STAGE_DECODE]),
                     "Sequences being prefilled, transferred or decoded.");
    count(e, "vllm:prompt_tokens_total", m->prompt_tokens,
          "Prompt tokens, cached ones included, as in usage.");
    count(e, "vllm:generation_tokens_total", m->generated_tokens, "Generated tokens, as in usage.");
    exposition_family(e, "vllm:request_success_total", "counter", "Sequences that ended, by reason.");
    counts_by(e, "finished_reason", FINISH_NAMES, m->finishes, N_FINISHES);
    exposition_family(e, "baton_requests_total", "counter",
                      "POST requests that ended, refused ones included.");
    counts_by(e, "outcome", OUTCOME_NAMES, m->outcomes, N_OUTCOMES);
    spread(e, "vllm:request_prompt_tokens", &m->prompt_length, "Prompt length of finished sequences.");
    spread(e, "vllm:request_generation_tokens", &m->reply_length, "Reply length of finished sequences.");
}

static void scrape_latency(const metrics *m, exposition *e)
{
    spread(e, "vllm:time_to_first_token_seconds", &m->first_token, "From arrival to the first token.");
    spread(e, "vllm:inter_token_latency_seconds", &m->token_gap,
           "Between a sequence's outputs; with drafts, an output may hold several tokens.");
    spread(e, "vllm:request_time_per_output_token_seconds", &m->time_per_token,
           "A finished sequence's mean time for each token after the first.");
    spread(e, "vllm:e2e_request_latency_seconds", &m->total_time, "From arrival to the last token.");
    spread(e, "vllm:request_queue_time_seconds", &m->queue_time, "From being read to the start of prefill.");
    spread(e, "vllm:request_inference_time_seconds", &m->inference_time,
           "From the start of prefill to the last token.");
    spread(e, "vllm:request_prefill_time_seconds", &m->prefill_time,
           "From the start of prefill to the first token.");
    spread(e, "vllm:request_decode_time_seconds", &m->decode_time, "From the first token to the last.");
}

static void scrape_stages(const metrics *m, exposition *e)
{
    exposition_family(e, "baton_stage_sequences", "gauge", "Sequences in each stage now.");
    for (int i = 0; i < N_STAGES; i++) {
        exposition_label(e, "stage", STAGE_NAMES[i]);
        exposition_sample(e, (double)m->in_stage[i]);
    }
    exposition_family(e, "baton_stage_duration_seconds", "histogram",
                      "Time that finished sequences spent in each stage.");
    for (int i = 0; i < N_STAGES; i++) {
        exposition_label(e, "stage", STAGE_NAMES[i]);
        exposition_histogram(e, &m->stage_time[i]);
    }
    count(e, "baton_transfers_total", m->n_transfers, "Prompts whose KV a prefill worker delivered.");
    count(e, "baton_transfer_failures_total", m->failovers[RETRY_TRANSFER_FAILED],
          "Hand-offs that failed between two live workers.");
    exposition_family(e, "baton_failovers_total", "counter",
                      "Attempts that broke and left their sequence to another.");
    counts_by(e, "cause", CAUSE_NAMES, m->failovers, N_RETRY_CAUSES);
}

static void scrape_cache(const metrics *m, exposition *e)
{
    count(e, "vllm:prefix_cache_queries_total", m->queried_tokens,
          "Prompt tokens looked up in the prefix cache.");
    count(e, "vllm:prefix_cache_hits_total", m->hit_tokens, "Prompt tokens that no worker had to compute.");
    count(e, "baton_cache_predicted_hit_tokens_total", m->predicted_tokens,
          "Prompt tokens that the router's index expected to be cached.");
    count(e, "baton_cache_actual_hit_tokens_total", m->hit_tokens, "Prompt tokens that were cached.");
    count(e, "baton_cache_overpredicted_tokens_total", m->overpredicted_tokens,
          "Prompt tokens that were expected to be cached, and were not.");
}

static void scrape_drafts(const metrics *m, exposition *e)
{
    count(e, "vllm:spec_decode_num_drafts_total", m->n_draft_steps,
          "Outputs that settled at least one draft token.");
    count(e, "vllm:spec_decode_num_draft_tokens_total", m->accepted_drafts + m->rejected_drafts,
          "Draft tokens, accepted or rejected.");
    count(e, "vllm:spec_decode_num_accepted_tokens_total", m->accepted_drafts, "Accepted draft tokens.");
    exposition_family(e, "vllm:spec_decode_num_accepted_tokens_per_pos_total", "counter",
                      "Accepted draft tokens, by their place in the draft.");
    for (int i = 0; i < MAX_DRAFTS; i++) {
        exposition_label_number(e, "position", i);
        exposition_sample(e, (double)m->accepted_at[i]);
    }
}

void scrape_requests(const metrics *m, exposition *e)
{
    scrape_traffic(m, e);
    scrape_latency(m, e);
    scrape_stages(m, e);
    scrape_cache(m, e);
    scrape_drafts(m, e);
}
