#include "deploy/baton/bench/report.h"

#include "base/json_field.h"
#include "base/macros.h"
#include "deploy/baton/client/terminal.h"

/* Above this share of a core, the load generator's own delays begin to show in the results. */
#define BUSY_CPU_SHARE 0.9

static const char *const STATISTICS[] = {"mean", "p50", "p90", "p99", "max"};

static json_t *ratio(double part, double whole)
{
    return whole > 0 ? json_real(part / whole) : json_null();
}

static json_t *describe_samples(sample_vec *samples)
{
    summary s = summary_of(samples);
    if (!s.count)
        return json_null();
    return json_pack("{s:f, s:f, s:f, s:f, s:f}", "mean", s.mean, "p50", s.p50, "p90", s.p90, "p99", s.p99,
                     "max", s.max);
}

/* As much as is UTF-8: a message may quote the command line. */
static json_t *describe_message(const char *message)
{
    json_t *text = NULL;
    for (size_t length = strlen(message); !text; length--)
        text = json_stringn(message, length);
    return text;
}

static json_t *describe_failures(const tally *t)
{
    json_t *failures = json_object();
    for (size_t i = 0; i < t->causes.count; i++) {
        const failure_count *cause = &t->causes.items[i];
        json_object_set_new(failures, cause->name,
                            json_pack("{s:I, s:o}", "count", (json_int_t)cause->count, "first",
                                      describe_message(cause->first.message)));
    }
    return failures;
}

static void set_count(json_t *object, const char *key, int64_t count)
{
    json_object_set_new(object, key, json_integer(count));
}

static json_t *describe_requests(const tally *t)
{
    json_t *requests = json_object();
    set_count(requests, "planned", t->n_planned);
    set_count(requests, "succeeded", t->n_succeeded);
    set_count(requests, "rejected", t->n_rejected);
    set_count(requests, "failed", t->n_failed);
    set_count(requests, "unfinished", t->n_planned - t->n_succeeded - t->n_rejected - t->n_failed);
    set_count(requests, "short", t->n_short);
    return requests;
}

static json_t *describe_tokens(const tally *t)
{
    json_t *tokens = json_object();
    set_count(tokens, "prompt", t->n_prompt_tokens);
    set_count(tokens, "cached", t->n_cached_tokens);
    set_count(tokens, "output", t->n_output_tokens);
    set_count(tokens, "drafts_accepted", t->n_accepted_drafts);
    set_count(tokens, "drafts_rejected", t->n_rejected_drafts);
    return tokens;
}

static json_t *describe_goodput(const tally *t)
{
    if (t->slo_ttft_ms == 0 && t->slo_tpot_ms == 0)
        return json_null();
    json_t *goodput = json_object();
    int64_t n_finished = t->n_succeeded + t->n_rejected + t->n_failed;
    json_object_set_new(goodput, "slo_ttft_ms", t->slo_ttft_ms > 0 ? json_real(t->slo_ttft_ms) : json_null());
    json_object_set_new(goodput, "slo_tpot_ms", t->slo_tpot_ms > 0 ? json_real(t->slo_tpot_ms) : json_null());
    set_count(goodput, "requests", t->n_good);
    json_object_set_new(goodput, "requests_per_s", ratio((double)t->n_good, t->duration_s));
    json_object_set_new(goodput, "share", ratio((double)t->n_good, (double)n_finished));
    return goodput;
}

static json_t *describe_client(tally *t)
{
    json_t *client = json_object();
    set_count(client, "peak_streams", t->peak_streams);
    set_count(client, "chunks", t->n_chunks);
    json_object_set_new(client, "chunks_per_s", ratio((double)t->n_chunks, t->duration_s));
    json_object_set_new(client, "cpu_share", ratio(t->cpu_s, t->duration_s));
    json_object_set_new(client, "send_delay_ms", describe_samples(&t->send_delay_ms));
    return client;
}

json_t *report_create(tally *t, const char *model, int seed)
{
    const struct {
        const char *key;
        json_t *value;
    } fields[] = {
        {"model", json_string(model)},
        {"seed", json_integer(seed)},
        {"interrupted", json_boolean(t->interrupted)},
        {"duration_s", json_real(t->duration_s)},
        {"requests", describe_requests(t)},
        {"failures", describe_failures(t)},
        {"tokens", describe_tokens(t)},
        {"ttft_ms", describe_samples(&t->ttft_ms)},
        {"tpot_ms", describe_samples(&t->tpot_ms)},
        {"end_to_end_ms", describe_samples(&t->end_to_end_ms)},
        {"requests_per_s", ratio((double)t->n_succeeded, t->duration_s)},
        {"prompt_tokens_per_s", ratio((double)t->n_prompt_tokens, t->duration_s)},
        {"output_tokens_per_s", ratio((double)t->n_output_tokens, t->duration_s)},
        {"goodput", describe_goodput(t)},
        {"hit_rate",
         t->knows_cached ? ratio((double)t->n_cached_tokens, (double)t->n_prompt_tokens) : json_null()},
        {"draft_acceptance",
         ratio((double)t->n_accepted_drafts, (double)(t->n_accepted_drafts + t->n_rejected_drafts))},
        {"client", describe_client(t)},
    };
    json_t *report = json_object();
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        json_object_set_new(report, fields[i].key, fields[i].value);
    return report;
}

static double number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

static void begin_row(buf *out, const char *title)
{
    buf_format(out, "%-24s", title);
}

static void end_row_with_text(buf *out, const json_t *text)
{
    terminal_escape(out, json_string_value(text), json_string_length(text), TEXT_ONE_LINE);
    buf_append_byte(out, '\n');
}

static void format_requests(const json_t *report, buf *out)
{
    const json_t *requests = json_object_get(report, "requests"), *cause;
    begin_row(out, "Model");
    end_row_with_text(out, json_object_get(report, "model"));
    begin_row(out, "Duration");
    buf_format(out, "%.2f s with seed %.0f%s\n", number(report, "duration_s"), number(report, "seed"),
               json_is_true(json_object_get(report, "interrupted")) ? ", interrupted" : "");
    begin_row(out, "Requests");
    buf_format(out, "%.0f succeeded, %.0f rejected (429), %.0f failed, %.0f unfinished\n",
               number(requests, "succeeded"), number(requests, "rejected"), number(requests, "failed"),
               number(requests, "unfinished"));
    const char *name;
    json_object_foreach(json_object_get(report, "failures"), name, cause)
    {
        buf_format(out, "  %-22s%.0f, first: ", name, number(cause, "count"));
        end_row_with_text(out, json_object_get(cause, "first"));
    }
}

static void format_times(buf *out, const char *title, const json_t *times)
{
    if (!times)
        return;
    begin_row(out, title);
    for (size_t i = 0; i < COUNT_OF(STATISTICS); i++)
        buf_format(out, " %10.2f", number(times, STATISTICS[i]));
    buf_append_byte(out, '\n');
}

static void format_latencies(const json_t *report, buf *out)
{
    begin_row(out, "Milliseconds");
    for (size_t i = 0; i < COUNT_OF(STATISTICS); i++)
        buf_format(out, " %10s", STATISTICS[i]);
    buf_append_byte(out, '\n');
    format_times(out, "Time to first token", json_field(report, "ttft_ms"));
    format_times(out, "Time per output token", json_field(report, "tpot_ms"));
    format_times(out, "End to end", json_field(report, "end_to_end_ms"));
    format_times(out, "Delay in sending", json_field(json_object_get(report, "client"), "send_delay_ms"));
}

static void format_goodput(const json_t *goodput, buf *out)
{
    begin_row(out, "Goodput");
    buf_format(out, "%.2f requests/s; %.1f%% met", number(goodput, "requests_per_s"),
               100 * number(goodput, "share"));
    double ttft_ms = number(goodput, "slo_ttft_ms"), tpot_ms = number(goodput, "slo_tpot_ms");
    if (ttft_ms > 0)
        buf_format(out, " %g ms to the first token%s", ttft_ms, tpot_ms > 0 ? " and" : "");
    if (tpot_ms > 0)
        buf_format(out, " %g ms per token", tpot_ms);
    buf_append_byte(out, '\n');
}

static void format_share(buf *out, const char *title, const json_t *share, double whole, const char *unit)
{
    begin_row(out, title);
    if (share)
        buf_format(out, "%.1f%% of %.0f %s\n", 100 * json_number_value(share), whole, unit);
    else
        buf_append_text(out, "none reported\n");
}

static void format_rates(const json_t *report, buf *out)
{
    const json_t *tokens = json_object_get(report, "tokens"), *client = json_object_get(report, "client");
    begin_row(out, "Throughput");
    buf_format(out, "%.2f requests/s, %.1f prompt tokens/s, %.1f output tokens/s\n",
               number(report, "requests_per_s"), number(report, "prompt_tokens_per_s"),
               number(report, "output_tokens_per_s"));
    if (json_field(report, "goodput"))
        format_goodput(json_field(report, "goodput"), out);
    format_share(out, "Hit rate", json_field(report, "hit_rate"), number(tokens, "prompt"), "prompt tokens");
    format_share(out, "Draft acceptance", json_field(report, "draft_acceptance"),
                 number(tokens, "drafts_accepted") + number(tokens, "drafts_rejected"), "drafts");
    begin_row(out, "Load generator");
    buf_format(out, "%.0f%% of a core, %.0f chunks/s, at most %.0f open\n", 100 * number(client, "cpu_share"),
               number(client, "chunks_per_s"), number(client, "peak_streams"));
    if (number(client, "cpu_share") > BUSY_CPU_SHARE)
        buf_append_text(out,
                        "\nThe load generator was saturated, so the server may be faster than this shows.\n");
    double n_short = number(json_object_get(report, "requests"), "short");
    if (n_short > 0)
        buf_format(out, "\n%.0f of the replies had fewer tokens than were asked for.\n", n_short);
}

void report_format_table(const json_t *report, buf *out)
{
    format_requests(report, out);
    if (!json_field(report, "ttft_ms"))
        return;
    buf_append_byte(out, '\n');
    format_latencies(report, out);
    buf_append_byte(out, '\n');
    format_rates(report, out);
}
