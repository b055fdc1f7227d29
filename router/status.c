#include "router/status.h"

#include <inttypes.h>
#include <math.h>

#include "router/text/json_out.h"

static void write_text_member(buf *out, const char *key, const char *text)
{
    buf_format(out, ",\"%s\":", key);
    json_out_text(out, text);
}

static void write_layout(const Wire__Status *status, buf *out)
{
    buf_append_text(out, ",\"layout\":{");
    for (size_t i = 0; i < status->n_layout; i++) {
        json_out_separator(out, i);
        json_out_text(out, status->layout[i]->name);
        buf_append_byte(out, ':');
        json_out_text(out, status->layout[i]->value);
    }
    buf_append_byte(out, '}');
}

static void write_tier(const char *name, const Wire__Tier *given, buf *out)
{
    Wire__Tier tier = given ? *given : (Wire__Tier)WIRE__TIER__INIT;
    buf_format(out,
               ",\"%s\":{\"total\":%u,\"used\":%u,\"stored\":%" PRIu64 ",\"loaded\":%" PRIu64
               ",\"failures\":%" PRIu64 ",\"page_ms\":%.4g,\"hung\":%s}",
               name, tier.total, tier.used, tier.stored, tier.loaded, tier.failures,
               isfinite(tier.page_ms) ? tier.page_ms : 0, tier.hung ? "true" : "false");
}

static void write_load(const worker *w, buf *out)
{
    const Wire__Status *status = w->status;
    Wire__Pages pages = status->pages ? *status->pages : (Wire__Pages)WIRE__PAGES__INIT;
    buf_format(out, ",\"requests\":%u,\"worker_requests\":%u", w->n_requests, status->n_requests);
    buf_format(out, ",\"pages\":{\"total\":%u,\"free\":%u,\"cached\":%u,\"held\":%u}", pages.total,
               pages.free, pages.cached, pages.held);
    buf_format(out, ",\"page_bytes\":%" PRIu64, status->page_bytes);
    write_tier("host_cache", status->host_cache, out);
    write_tier("disk_cache", status->disk_cache, out);
    Wire__PeerTotals peers =
        status->peer_pages ? *status->peer_pages : (Wire__PeerTotals)WIRE__PEER_TOTALS__INIT;
    buf_format(out, ",\"peer_pages\":{\"borrowed\":%" PRIu64 ",\"lent\":%" PRIu64 ",\"missed\":%" PRIu64 "}",
               peers.borrowed, peers.lent, peers.missed);
    buf_format(out, ",\"steps\":%" PRIu64 ",\"graph_steps\":%" PRIu64 ",\"preemptions\":%" PRIu64,
               status->n_steps, status->n_graph_steps, status->n_preemptions);
    buf_format(out, ",\"shared_prefix_tokens\":%" PRIu64, status->n_shared_keys);
    buf_format(out, ",\"transferred_bytes\":%" PRIu64 ",\"transfer_us\":%" PRIu64, status->transferred_bytes,
               status->transfer_us);
}

static void write_placement(const worker *w, buf *out)
{
    const float *ms = w->rates.ms;
    buf_format(out, ",\"other_requests\":%u,\"queued_tokens\":%" PRId64, w->others.n_requests,
               worker_queued(w).tokens);
    buf_format(out, ",\"index\":{\"pages\":%zu,\"guessed\":%zu,\"exact\":%s,\"snapshots\":%" PRIu64 "}",
               w->cache.stored.count, w->cache.guessed.count, mirror_is_exact(&w->cache) ? "true" : "false",
               w->cache.n_snapshots);
    buf_format(out,
               ",\"rates\":{\"token_ms\":%.4g,\"attended_ms\":%.4g,\"prefix_ms\":%.4g,\"step_ms\":%.4g,"
               "\"stream_ms\":%.4g,\"context_ms\":%.4g,\"page_ms\":%.4g,"
               "\"sharing_ms\":%.4g,\"host_page_ms\":%.4g,\"disk_page_ms\":%.4g}",
               ms[RATE_TOKEN], ms[RATE_ATTENDED], ms[RATE_PREFIX], ms[RATE_STEP], ms[RATE_STREAM],
               ms[RATE_CONTEXT], ms[RATE_PAGE], ms[RATE_SHARING], ms[RATE_HOST], ms[RATE_DISK]);
}

static void write_broken_pairs(const worker *w, bool with_addresses, buf *out)
{
    buf_append_text(out, ",\"unreachable_from\":[");
    for (size_t i = 0; i < w->broken_pairs.count; i++) {
        json_out_separator(out, i);
        buf_format(out, "{\"id\":\"%016" PRIx64 "\"", w->broken_pairs.items[i].sender);
        if (with_addresses)
            write_text_member(out, "reason", w->broken_pairs.items[i].cause.message);
        buf_append_byte(out, '}');
    }
    buf_append_byte(out, ']');
}

static void write_worker(const worker *w, bool with_addresses, buf *out)
{
    const Wire__Status *status = w->status;
    buf_format(out, "{\"id\":\"%016" PRIx64 "\",\"role\":\"%s\",\"pid\":%u,\"state\":\"%s\"", w->id,
               worker_role_name(w), status->pid, worker_state_name(w));
    buf_format(out, ",\"group\":\"%016" PRIx64 "\"", worker_group(w));
    if (w->refusal && with_addresses) /* It may name one. */
        write_text_member(out, "reason", w->refusal);
    write_load(w, out);
    write_placement(w, out);
    if (with_addresses) {
        write_text_member(out, "address", status->address);
        write_text_member(out, "host", status->host);
    }
    write_text_member(out, "model", status->model);
    write_text_member(out, "weights", status->weights);
    write_text_member(out, "commit", status->commit);
    write_text_member(out, "device", status->device);
    write_text_member(out, "numeric_class", status->numeric_class);
    write_text_member(out, "transport", status->transport);
    buf_format(out, ",\"protocol\":%u,\"max_context\":%u,\"drafting\":%s", status->protocol,
               status->max_context, status->drafting ? "true" : "false");
    write_layout(status, out);
    write_broken_pairs(w, with_addresses, out);
    buf_append_byte(out, '}');
}

void status_write_cluster(const service *s, bool with_addresses, buf *out)
{
    const worker_vec *workers = cluster_workers(control_cluster(s->control));
    buf_format(out, "{\"version\":\"%s\",\"requests\":%d", BATON_VERSION, s->n_calls);
    write_text_member(out, "model", s->model->names.items[0]);
    write_text_member(out, "model_description", s->model->description);
    write_text_member(out, "weights", cluster_weights(control_cluster(s->control)));
    write_text_member(out, "commit", s->model->commit.text);
    write_text_member(out, "tool_format", chat_traits_tool_format(&s->model->traits));
    write_text_member(out, "reasoning_format", chat_traits_reasoning_format(&s->model->traits));
    if (with_addresses)
        write_text_member(out, "control_address", control_address(s->control));
    buf_format(out, ",\"departed_workers\":%" PRIu64 ",\"workers\":[",
               cluster_get_totals(control_cluster(s->control))->n_departed_workers);
    for (size_t i = 0; i < workers->count; i++) {
        json_out_separator(out, i);
        write_worker(workers->items[i], with_addresses, out);
    }
    buf_append_text(out, "]}");
}

void status_write_model(const service *s, const char *name, buf *out)
{
    buf_append_text(out, "{\"id\":");
    json_out_text(out, name);
    buf_format(out,
               ",\"object\":\"model\",\"created\":%" PRId64 ",\"owned_by\":\"baton\",\"max_model_len\":%u}",
               s->started_s, service_max_context(s));
}

void status_write_models(const service *s, buf *out)
{
    buf_append_text(out, "{\"object\":\"list\",\"data\":[");
    for (size_t i = 0; i < s->model->names.count; i++) {
        json_out_separator(out, i);
        status_write_model(s, s->model->names.items[i], out);
    }
    buf_append_text(out, "]}");
}
