#include "router/metrics/metrics.h"

#include <inttypes.h>
#include <time.h>

#include "router/metrics/state.h"

metrics *metrics_create(const metrics_config *config)
{
    metrics *m = xcalloc(1, sizeof *m);
    m->config = *config;
    m->started_s = time(NULL);
    TAILQ_INIT(&m->live);
    m->first_token.scale = FIRST_TOKEN_SCALE;
    m->token_gap.scale = m->time_per_token.scale = TOKEN_GAP_SCALE;
    m->total_time.scale = m->queue_time.scale = m->inference_time.scale = REQUEST_TIME_SCALE;
    m->prefill_time.scale = m->decode_time.scale = REQUEST_TIME_SCALE;
    m->prompt_length.scale = m->reply_length.scale = histogram_token_scale(config->max_context);
    for (int i = 0; i < N_STAGES; i++)
        m->stage_time[i].scale = STAGE_SCALE;
    return m;
}

void metrics_free(metrics *m)
{
    if (!m)
        return;
    CHECK(TAILQ_EMPTY(&m->live));
    buf_free(&m->line);
    free(m);
}

static void scrape_process(const metrics *m, exposition *e)
{
    struct timespec cpu;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &cpu);
    exposition_family(e, "baton_build_info", "gauge", "The router's version.");
    exposition_label(e, "version", BATON_VERSION);
    exposition_sample(e, 1);
    exposition_gauge(e, "process_start_time_seconds", (double)m->started_s,
                     "When the router started, in Unix time.");
    exposition_counter(e, "process_cpu_seconds_total", (double)cpu.tv_sec + (double)cpu.tv_nsec / 1e9,
                       "CPU time that the router has used.");
    exposition_counter(e, "baton_log_dropped_lines_total", (double)m->n_dropped_lines,
                       "Request log lines that standard output did not take.");
    exposition_counter(e, "baton_traces_dropped_total",
                       m->config.exporter ? (double)exporter_count_dropped(m->config.exporter) : 0,
                       "Requests whose spans did not reach the collector.");
}

static void scrape_clients(http_load load, exposition *e)
{
    exposition_gauge(e, "baton_http_connections", (double)load.n_connections, "Clients' open connections.");
    exposition_gauge(e, "baton_http_body_bytes", (double)load.body_bytes,
                     "The memory of open requests: their bodies, and what is kept for them.");
    exposition_gauge(e, "baton_http_unread_bytes", (double)load.unread_bytes,
                     "What waits in the router for clients that are behind.");
    exposition_counter(e, "baton_http_dropped_total", (double)load.n_dropped,
                       "Clients that were dropped for reading too slowly.");
}

void metrics_write_prometheus(const metrics *m, const cluster *c, http_load load, bool with_addresses,
                              buf *out)
{
    exposition e = {.out = out, .model_name = m->config.model_name, .with_addresses = with_addresses};
    scrape_requests(m, &e);
    scrape_workers(c, &e);
    scrape_clients(load, &e);
    scrape_process(m, &e);
    exposition_finish(&e);
}

void metrics_write_activity(const metrics *m, const cluster *c, const tenant *viewer, int64_t now_us,
                            buf *out)
{
    uint64_t n_failovers = 0;
    for (int i = 0; i < N_RETRY_CAUSES; i++)
        n_failovers += m->failovers[i];
    buf_format(out, "{\"uptime_s\":%" PRId64 ",\"failovers\":%" PRIu64 ",\"prefill_waiting_tokens\":%" PRId64,
               time(NULL) - m->started_s, n_failovers, cluster_prefill_backlog_tokens(c));
    buf_format(out, ",\"lost_workers\":%" PRIu64, cluster_get_totals(c)->n_lost_workers);
    for (int i = 0; i < N_STAGES; i++)
        buf_format(out, "%s\"%s\":%" PRId64, i ? "," : ",\"stages\":{", STAGE_NAMES[i], m->in_stage[i]);
    buf_append_text(out, "},\"running\":");
    records_write_live(m, viewer, now_us, out);
    buf_append_byte(out, ',');
    history_write(&m->history, viewer, now_us, out);
    buf_append_byte(out, '}');
}
