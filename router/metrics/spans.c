#include "router/metrics/spans.h"

#include <inttypes.h>

#include "base/random.h"
#include "router/text/json_out.h"

enum { KIND_INTERNAL = 1, KIND_SERVER = 2, STATUS_ERROR = 2 };

typedef struct {
    const char *trace_id, *parent_id;
    uint64_t id;
    int kind;
    int64_t start_unix_us, length_us;
} span;

/* Leaves the object open. */
static void begin_span(const span *s, buf *out)
{
    buf_format(out, "{\"traceId\":\"%s\",\"spanId\":\"%016" PRIx64 "\",\"parentSpanId\":\"%s\",\"kind\":%d",
               s->trace_id, s->id, s->parent_id, s->kind);
    buf_format(out, ",\"startTimeUnixNano\":\"%" PRId64 "000\",\"endTimeUnixNano\":\"%" PRId64 "000\"",
               s->start_unix_us, s->start_unix_us + s->length_us);
}

static void begin_attribute(const char *key, const char *type, buf *out)
{
    json_out_separator(out, out->data[out->length - 1] != '[');
    buf_format(out, "{\"key\":\"%s\",\"value\":{\"%sValue\":", key, type);
}

static void write_text(const char *key, const char *text, buf *out)
{
    if (!text || !*text)
        return;
    begin_attribute(key, "string", out);
    json_out_text(out, text);
    buf_append_text(out, "}}");
}

static void write_count(const char *key, size_t count, buf *out)
{
    begin_attribute(key, "int", out);
    buf_format(out, "\"%zu\"}}", count);
}

static void write_seconds(const char *key, int64_t us, buf *out)
{
    if (us < 0)
        return;
    begin_attribute(key, "double", out);
    buf_format(out, "%.6f}}", (double)us / 1e6);
}

static void write_worker(const char *key, uint64_t id, buf *out)
{
    if (!id)
        return;
    begin_attribute(key, "string", out);
    buf_format(out, "\"%016" PRIx64 "\"}}", id);
}

/* Names are those of OpenTelemetry's semantic conventions where it has one, and vLLM's for latencies. */
static void write_attributes(const request_summary *s, const char *model_name, buf *out)
{
    buf_append_text(out, ",\"attributes\":[");
    write_text("http.route", s->path, out);
    write_count("http.response.status_code", s->status, out);
    write_text("error.type", s->code, out);
    write_text("gen_ai.request.id", s->id, out);
    write_text("gen_ai.response.model", model_name, out);
    write_count("gen_ai.usage.input_tokens", s->usage.prompt, out);
    write_count("gen_ai.usage.output_tokens", s->usage.completion, out);
    write_seconds("gen_ai.latency.time_to_first_token", s->first_token_us, out);
    write_seconds("gen_ai.latency.e2e", s->total_us, out);
    write_text("baton.tenant", s->tenant_name, out);
    write_count("baton.cached_tokens", s->usage.cached, out);
    write_count("baton.failovers", s->n_failovers, out);
    write_worker("baton.prefill_worker", s->course.route.prefill, out);
    write_worker("baton.decode_worker", s->course.route.decode, out);
    buf_append_byte(out, ']');
}

void spans_write(const request_summary *s, const char *model_name, buf *out)
{
    uint64_t random = random_id();
    span whole = {.trace_id = s->trace.trace_id,
                  .parent_id = s->trace.parent_id,
                  .id = random,
                  .kind = KIND_SERVER,
                  .start_unix_us = s->arrival_unix_us,
                  .length_us = s->total_us};
    begin_span(&whole, out);
    buf_format(out, ",\"name\":\"POST %s\"", s->path);
    write_attributes(s, model_name, out);
    if (outcome_of_status(s->status) == OUTCOME_FAILED)
        buf_format(out, ",\"status\":{\"code\":%d}", STATUS_ERROR);
    buf_append_byte(out, '}');

    char whole_id[sizeof s->trace.parent_id];
    snprintf(whole_id, sizeof whole_id, "%016" PRIx64, whole.id);
    span stage = {.trace_id = whole.trace_id,
                  .parent_id = whole_id,
                  .kind = KIND_INTERNAL,
                  .start_unix_us = whole.start_unix_us};
    for (int i = 0; i < N_STAGES; i++) {
        if (!(stage.length_us = s->course.spent_us[i]))
            continue;
        stage.id = random_next(&random) | 1;
        buf_append_byte(out, ',');
        begin_span(&stage, out);
        buf_format(out, ",\"name\":\"%s\"}", STAGE_NAMES[i]);
        stage.start_unix_us += stage.length_us;
    }
}
