/* The metrics of the workers, which every router reports alike. Names are a promise to operators. */
#include <inttypes.h>
#include <stdio.h>

#include "base/macros.h"
#include "kv/page.h"
#include "router/cluster/pairs.h"
#include "router/metrics/state.h"

enum { PAGES_FREE, PAGES_CACHED, PAGES_HELD, N_PAGE_STATES };

static const char *const ROLES[] = {"prefill", "decode"};
static const char *const STATES[] = {"ready", "connecting", "waiting", "draining", "stuck", "refused"};
static const char *const DRAFTERS[] = {"model", "lookup", "grammar"};
static const char *const PAGE_STATES[N_PAGE_STATES] = {"free", "cached", "held"};

static int64_t pages_of(const worker *w, int state)
{
    const Wire__Pages *p = w->status->pages;
    return !p ? 0 : state == PAGES_FREE ? p->free : state == PAGES_CACHED ? p->cached : p->held;
}

static bool has_role(const worker *w, const char *role)
{
    return strcmp(worker_role_name(w), role) == 0;
}

/* Of ready workers only: the others' pages can take no request. */
static int64_t pages_of_role(const worker_vec *workers, const char *role, int state)
{
    int64_t n_pages = 0;
    for (size_t i = 0; i < workers->count; i++)
        if (worker_is_ready(workers->items[i]) && has_role(workers->items[i], role))
            n_pages += pages_of(workers->items[i], state);
    return n_pages;
}

static void scrape_counts(const worker_vec *workers, exposition *e)
{
    exposition_family(e, "baton_workers", "gauge", "Workers that the router knows.");
    for (size_t role = 0; role < COUNT_OF(ROLES); role++) {
        for (size_t state = 0; state < COUNT_OF(STATES); state++) {
            int count = 0;
            for (size_t i = 0; i < workers->count; i++)
                count += has_role(workers->items[i], ROLES[role]) &&
                         strcmp(worker_state_name(workers->items[i]), STATES[state]) == 0;
            exposition_label(e, "role", ROLES[role]);
            exposition_label(e, "state", STATES[state]);
            exposition_sample(e, count);
        }
    }
}

static void scrape_pairs(const worker_vec *workers, exposition *e)
{
    int count = 0;
    for (size_t i = 0; i < workers->count; i++)
        for (size_t k = 0; k < workers->items[i]->broken_pairs.count; k++)
            count += workers->items[i]->broken_pairs.items[k].pause_ms > PAIR_FIRST_PAUSE_MS;
    exposition_gauge(e, "baton_unreachable_pairs", count,
                     "Pairs of workers whose transfers failed twice in a row.");
}

static void scrape_pools(const worker_vec *workers, exposition *e)
{
    exposition_family(e, "baton_pages", "gauge", "KV pages of ready workers.");
    for (size_t role = 0; role < COUNT_OF(ROLES); role++) {
        for (int state = 0; state < N_PAGE_STATES; state++) {
            exposition_label(e, "role", ROLES[role]);
            exposition_label(e, "state", PAGE_STATES[state]);
            exposition_sample(e, (double)pages_of_role(workers, ROLES[role], state));
        }
    }
}

static bool any_caches_prefixes(const worker_vec *workers)
{
    for (size_t i = 0; i < workers->count; i++)
        if (workers->items[i]->status->prefix_cache)
            return true;
    return false;
}

static void scrape_decode_pool(const worker_vec *workers, exposition *e)
{
    static const char USAGE[] = "The share of ready decode workers' pages that requests hold, from 0 to 1.";
    int64_t n_pages = 0;
    for (int state = 0; state < N_PAGE_STATES; state++)
        n_pages += pages_of_role(workers, "decode", state);
    double usage = (double)pages_of_role(workers, "decode", PAGES_HELD) / (double)MAX(n_pages, 1);
    exposition_gauge(e, "vllm:kv_cache_usage_perc", usage, USAGE);
    exposition_gauge(e, "baton_decode_kv_usage_ratio", usage, USAGE);
    exposition_family(e, "vllm:cache_config_info", "gauge", "Ready decode workers' pools, taken as one.");
    exposition_label_number(e, "block_size", PAGE_TOKENS);
    exposition_label_number(e, "num_gpu_blocks", n_pages);
    exposition_label(e, "enable_prefix_caching", any_caches_prefixes(workers) ? "True" : "False");
    exposition_sample(e, 1);
}

static void label_worker(const worker *w, exposition *e)
{
    char id[17];
    snprintf(id, sizeof id, "%016" PRIx64, w->id);
    exposition_label(e, "worker", id);
    exposition_label(e, "role", worker_role_name(w));
}

static void sample_info(const worker *w, exposition *e)
{
    if (w->refusal) /* Its class gives no answers. */
        return;
    label_worker(w, e);
    if (e->with_addresses)
        exposition_label(e, "address", w->status->address);
    exposition_label(e, "device", w->status->device);
    exposition_label(e, "transport", w->status->transport);
    exposition_label(e, "numeric_class", w->status->numeric_class);
    exposition_sample(e, 1);
}

static void sample_sequences(const worker *w, exposition *e)
{
    label_worker(w, e);
    exposition_sample(e, w->status->n_requests);
}

static void sample_steps(const worker *w, exposition *e)
{
    label_worker(w, e);
    exposition_sample(e, (double)w->status->n_steps);
}

static void sample_pages(const worker *w, exposition *e)
{
    for (int state = 0; state < N_PAGE_STATES; state++) {
        label_worker(w, e);
        exposition_label(e, "state", PAGE_STATES[state]);
        exposition_sample(e, (double)pages_of(w, state));
    }
}

static void sample_by_drafter(const worker *w, const uint64_t *counts, size_t n_counts, exposition *e)
{
    for (size_t i = 0; i < MIN(n_counts, COUNT_OF(DRAFTERS)) && has_role(w, "decode"); i++) {
        label_worker(w, e);
        exposition_label(e, "drafter", DRAFTERS[i]);
        exposition_sample(e, (double)counts[i]);
    }
}

static void sample_drafts(const worker *w, exposition *e)
{
    sample_by_drafter(w, w->status->verified_drafts, w->status->n_verified_drafts, e);
}

static void sample_accepted_drafts(const worker *w, exposition *e)
{
    sample_by_drafter(w, w->status->accepted_drafts, w->status->n_accepted_drafts, e);
}
/* Each field of a Tier, in turn. A tier that a worker lacks has zeros. */
#define TIER_SAMPLER(field)                                                                                  \
    static void sample_tier_##field(const worker *w, exposition *e)                                          \
    {                                                                                                        \
        const Wire__Tier *host = w->status->host_cache, *disk = w->status->disk_cache;                       \
        sample_tier(w, "host", host ? (double)host->field : 0, e);                                           \
        sample_tier(w, "disk", disk ? (double)disk->field : 0, e);                                           \
    }

static void sample_tier(const worker *w, const char *tier, double value, exposition *e)
{
    label_worker(w, e);
    exposition_label(e, "tier", tier);
    exposition_sample(e, value);
}

TIER_SAMPLER(used)
TIER_SAMPLER(total)
TIER_SAMPLER(stored)
TIER_SAMPLER(loaded)
TIER_SAMPLER(failures)

static void sample_peer_pages(const worker *w, exposition *e)
{
    const Wire__PeerTotals *pages = w->status->peer_pages;
    const char *outcomes[] = {"borrowed", "lent", "missed"};
    uint64_t counts[] = {pages ? pages->borrowed : 0, pages ? pages->lent : 0, pages ? pages->missed : 0};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        label_worker(w, e);
        exposition_label(e, "outcome", outcomes[i]);
        exposition_sample(e, (double)counts[i]);
    }
}

static const struct {
    const char *name, *type, *help;
    void (*sample)(const worker *w, exposition *e);
} PER_WORKER[] = {
    {"baton_worker_info", "gauge", "What a worker computes on, and what carries its KV.", sample_info},
    {"baton_worker_sequences", "gauge", "Sequences on a worker, waiting or not.", sample_sequences},
    {"baton_worker_steps_total", "counter", "Steps that a worker has computed.", sample_steps},
    {"baton_worker_draft_tokens_total", "counter", "Draft tokens that a worker has verified.", sample_drafts},
    {"baton_worker_accepted_draft_tokens_total", "counter", "Those that it accepted.",
     sample_accepted_drafts},
    {"baton_worker_pages", "gauge", "A worker's KV pages.", sample_pages},
    {"baton_tier_pages", "gauge", "KV pages in a worker's host memory or disk cache.", sample_tier_used},
    {"baton_tier_capacity_pages", "gauge", "The most that each can hold.", sample_tier_total},
    {"baton_tier_stored_pages_total", "counter", "Pages copied to each.", sample_tier_stored},
    {"baton_tier_loaded_pages_total", "counter", "Pages copied from each to the tier above.",
     sample_tier_loaded},
    {"baton_tier_failures_total", "counter", "Copies that failed or hung, and refusals of more memory.",
     sample_tier_failures},
    {"baton_peer_pages_total", "counter",
     "Cached pages that a worker took from peers, gave them, or asked for in vain.", sample_peer_pages},
};

static void scrape_each(const worker_vec *workers, exposition *e)
{
    for (size_t family = 0; family < COUNT_OF(PER_WORKER); family++) {
        exposition_family(e, PER_WORKER[family].name, PER_WORKER[family].type, PER_WORKER[family].help);
        for (size_t i = 0; i < workers->count; i++)
            if (!workers->items[i]->lost)
                PER_WORKER[family].sample(workers->items[i], e);
    }
}

static void scrape_totals(const cluster_totals *t, exposition *e)
{
    exposition_counter(e, "vllm:num_preemptions_total", (double)t->n_preemptions,
                       "Replies that gave up their pages to another.");
    exposition_counter(e, "baton_transfer_bytes_total", (double)t->transferred_bytes,
                       "KV that prefill workers sent.");
    exposition_counter(e, "baton_transfer_busy_seconds_total", (double)t->transfer_us / 1e6,
                       "Time during which that KV was moving, summed over prefill workers.");
    exposition_counter(e, "baton_lost_workers_total", (double)t->n_lost_workers,
                       "Workers that went away without draining.");
    exposition_counter(e, "baton_moved_replies_total", (double)t->n_moves,
                       "Replies that left a draining worker with their KV.");
}

void scrape_workers(const cluster *c, exposition *e)
{
    const worker_vec *workers = cluster_workers(c);
    exposition_gauge(e, "baton_prefill_waiting_tokens", (double)cluster_prefill_backlog_tokens(c),
                     "Prompt tokens that prefill workers have still to compute.");
    scrape_decode_pool(workers, e);
    scrape_counts(workers, e);
    scrape_pairs(workers, e);
    scrape_pools(workers, e);
    scrape_totals(cluster_get_totals(c), e);
    scrape_each(workers, e);
}
