#include "router/metrics/summary.h"

#include <inttypes.h>
#include <time.h>

#include "router/text/json_out.h"

const char *const STAGE_NAMES[] = {"read", "queue", "prefill", "transfer", "decode"};
const char *const OUTCOME_NAMES[] = {"ok", "cancelled", "invalid", "unauthorized", "rejected", "failed"};
const char *const FINISH_NAMES[] = {"stop", "length", "abort", "error"};

request_outcome outcome_of_status(int status)
{
    if (status == STATUS_CLIENT_LEFT)
        return OUTCOME_CANCELLED;
    if (status == 401 || status == 403)
        return OUTCOME_UNAUTHORIZED;
    if (status == 429)
        return OUTCOME_REJECTED;
    return status >= 500 ? OUTCOME_FAILED : status >= 400 ? OUTCOME_INVALID : OUTCOME_OK;
}

static void write_time(int64_t unix_ms, buf *out)
{
    char text[32];
    struct tm utc;
    strftime(text, sizeof text, "%FT%T", gmtime_r(&(time_t){unix_ms / 1000}, &utc));
    buf_format(out, "\"time\":\"%s.%03dZ\"", text, (int)(unix_ms % 1000));
}

static void write_text(const char *key, const char *text, buf *out)
{
    buf_format(out, ",\"%s\":", key);
    json_out_text(out, text);
}

static void write_worker(const char *key, uint64_t id, buf *out)
{
    if (id)
        buf_format(out, ",\"%s\":\"%016" PRIx64 "\"", key, id);
    else
        write_text(key, NULL, out);
}

static void write_duration(const char *name, int64_t us, buf *out)
{
    if (us < 0)
        buf_format(out, ",\"%s_ms\":null", name);
    else
        buf_format(out, ",\"%s_ms\":%" PRId64 ".%03d", name, us / 1000, (int)(us % 1000));
}

static void write_outcome(const request_summary *s, buf *out)
{
    if (s->status)
        buf_format(out, ",\"status\":%d,\"outcome\":\"%s\"", s->status,
                   OUTCOME_NAMES[outcome_of_status(s->status)]);
    write_text("error", s->code, out);
    write_text("finish", s->status && s->n_choices ? FINISH_NAMES[s->course.finish] : NULL, out);
    write_text("stage", STAGE_NAMES[s->course.stage], out);
}

static void write_counts(const request_summary *s, buf *out)
{
    buf_format(out, ",\"failovers\":%u,\"choices\":%u", s->n_failovers, s->n_choices);
    buf_format(out, ",\"prompt_tokens\":%zu,\"cached_tokens\":%zu,\"predicted_tokens\":%zu", s->usage.prompt,
               s->usage.cached, s->predicted_tokens);
    buf_format(out, ",\"completion_tokens\":%zu,\"accepted_drafts\":%zu,\"rejected_drafts\":%zu",
               s->usage.completion, s->usage.accepted_drafts, s->usage.rejected_drafts);
}

void summary_write(const request_summary *s, buf *out)
{
    buf_append_byte(out, '{');
    write_time(s->arrival_unix_us / 1000, out);
    write_text("id", s->id, out);
    write_text("tenant", *s->tenant_name ? s->tenant_name : NULL, out);
    write_text("path", s->path, out);
    write_text("trace_id", *s->trace.trace_id ? s->trace.trace_id : NULL, out);
    write_outcome(s, out);
    write_worker("prefill_worker", s->course.route.prefill, out);
    write_worker("decode_worker", s->course.route.decode, out);
    write_counts(s, out);
    buf_format(out, ",\"ignored_fields\":[%s]", s->ignored_fields);
    for (int i = 0; i < N_STAGES; i++)
        write_duration(STAGE_NAMES[i], s->course.spent_us[i], out);
    write_duration("first_token", s->first_token_us, out);
    write_duration("total", s->total_us, out);
    buf_append_byte(out, '}');
}
