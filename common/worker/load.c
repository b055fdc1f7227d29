#include "worker/load.h"

#include "base/macros.h"
#include "image/encoding_work.h"

void worker_load_measure(worker_load *load, const role *r)
{
    *load = (worker_load){.pages = page_pool_counts(r->setup.pool),
                          .n_requests = (uint32_t)r->requests.ranked.count,
                          .draining = r->draining,
                          .n_preemptions = r->n_preemptions,
                          .peer_pages = r->peers.totals,
                          .drafts = r->drafts,
                          .chunk_tokens = r->setup.limits.max_prompt_tokens};
    if (r->setup.tiers) {
        load->host_cache = tiers_report(r->setup.tiers, TIER_HOST);
        load->disk_cache = tiers_report(r->setup.tiers, TIER_DISK);
    }
    for (size_t i = 0; i < r->requests.ranked.count; i++) {
        const sequence *seq = r->requests.ranked.items[i];
        link_load *link = &load->links[seq->link];
        link->n_requests++;
        link->context_tokens += (int64_t)seq->tokens.count;
        if (seq->imported)
            continue;
        int n_computed = MIN(seq->n_computed, seq->n_prompt), n_cached = MIN(seq->n_cached, n_computed);
        prompt_work left = prompt_work_left(&seq->images, n_computed, seq->n_prompt);
        link->queued = prompt_work_plus(link->queued, left);
        if (seq->tokens.count == (size_t)seq->n_prompt)
            link->done = prompt_work_plus(
                link->done, prompt_work_minus(prompt_work_left(&seq->images, n_cached, seq->n_prompt), left));
    }
}

void worker_describe_cache(const sequence_rules *rules, Wire__Status *fixed)
{
    fixed->prefix_cache = rules->prefix_cache;
    fixed->state_pages = rules->n_state_pages;
    fixed->sliding_parts = rules->sliding.n_parts;
    fixed->sliding_reach = rules->sliding.reach;
}

static void report_links(const worker_load *load, uint32_t link, Wire__Load *out)
{
    for (uint32_t other = 0; other < MAX_ROUTERS; other++) {
        const link_load *theirs = &load->links[other];
        if (other == link)
            continue;
        out->queued_tokens += theirs->queued.tokens;
        out->queued_attended += theirs->queued.attended;
        out->queued_prompts += theirs->queued.n_prompts;
        out->n_requests += theirs->n_requests;
        out->context_tokens += theirs->context_tokens;
    }
    out->done_tokens = load->links[link].done.tokens;
    out->done_attended = load->links[link].done.attended;
}

static Wire__Tier *report_tier(const tier_report *tier, Wire__Tier *out)
{
    wire__tier__init(out);
    out->used = tier->n_pages;
    out->total = tier->n_most;
    out->stored = tier->n_stored;
    out->loaded = tier->n_loaded;
    out->failures = tier->n_failures;
    out->hung = tier->is_hung;
    out->page_ms = (float)tier->page_ms;
    return tier->n_most ? out : NULL;
}

void worker_load_report(const worker_load *load, const Wire__Status *fixed, uint32_t link, status_report *out)
{
    *out = (status_report){.status = *fixed,
                           .pages = WIRE__PAGES__INIT,
                           .rates = WIRE__RATES__INIT,
                           .load = WIRE__LOAD__INIT,
                           .peer_pages = WIRE__PEER_TOTALS__INIT,
                           .drafts = load->drafts};
    out->pages.total = load->pages.total;
    out->pages.free = load->pages.free;
    out->pages.cached = load->pages.cached;
    out->pages.held = load->pages.held;
    step_timing_get_rates(&load->timing, (int)load->chunk_tokens, &out->rates);
    if (load->transferred_bytes)
        out->rates.page_ms = (float)((double)load->transfer_us / 1000 * (double)load->page_bytes /
                                     (double)load->transferred_bytes);
    report_links(load, link, &out->load);
    out->peer_pages.borrowed = load->peer_pages.n_borrowed;
    out->peer_pages.lent = load->peer_pages.n_lent;
    out->peer_pages.missed = load->peer_pages.n_missed;

    Wire__Status *status = &out->status;
    status->link = link;
    status->state = load->draining ? WIRE__WORKER_STATE__WORKER_DRAINING : WIRE__WORKER_STATE__WORKER_READY;
    status->pages = &out->pages;
    status->host_cache = report_tier(&load->host_cache, &out->host_cache);
    status->disk_cache = report_tier(&load->disk_cache, &out->disk_cache);
    status->peer_pages = &out->peer_pages;
    status->page_bytes = load->page_bytes;
    status->rates = &out->rates;
    status->load = &out->load;
    status->chunk_tokens = (uint32_t)load->chunk_tokens;
    status->n_requests = load->n_requests;
    status->n_steps = load->n_steps;
    status->n_graph_steps = load->n_graph_steps;
    status->n_shared_keys = load->n_shared_keys;
    status->n_preemptions = load->n_preemptions;
    status->verified_drafts = out->drafts.n_verified;
    status->accepted_drafts = out->drafts.n_accepted;
    status->n_verified_drafts = status->n_accepted_drafts = N_DRAFTERS;
    status->transferred_bytes = load->transferred_bytes;
    status->transfer_us = load->transfer_us;
    status->n_cache_events = load->n_cache_events;
}
