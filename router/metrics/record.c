#include "router/metrics/record.h"

#include <poll.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "base/macros.h"
#include "router/metrics/spans.h"
#include "router/metrics/state.h"
#include "router/text/json_out.h"

enum { MAX_LISTED_LIVE = 50 };

typedef struct {
    choice_course course;
    int64_t entered_us;                        /* its present stage */
    int64_t computing_us, first_us, latest_us; /* the start of its prefill, and its outputs */
    uint32_t n_prompt, n_generated, predicted_tokens;
    bool leads_prompt; /* it is its prompt's first choice */
    bool began, used_transfer, ended;
    bool attempt_spoke; /* the running attempt has given an output */
} choice_record;

struct request_record {
    TAILQ_ENTRY(request_record) entry;
    metrics *metrics;
    request_summary summary;
    choice_record *choices;
};

request_record *record_begin(metrics *m, const char *id, const char *path, const tenant *t, int64_t now_us)
{
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    request_record *r = xcalloc(1, sizeof *r);
    r->metrics = m;
    r->summary = (request_summary){.path = path,
                                   .arrival_unix_us = wall.tv_sec * 1000000 + wall.tv_nsec / 1000,
                                   .arrival_us = now_us,
                                   .first_token_us = -1};
    snprintf(r->summary.id, sizeof r->summary.id, "%s", id);
    if (t) {
        r->summary.tenant = t->id;
        memcpy(r->summary.tenant_name, t->name, sizeof t->name);
    }
    TAILQ_INSERT_TAIL(&m->live, r, entry);
    m->in_stage[STAGE_READ]++;
    return r;
}

void record_trace(request_record *r, const char *traceparent)
{
    r->summary.trace = trace_context_read(traceparent);
    if (!*r->summary.trace.trace_id && r->metrics->config.exporter)
        r->summary.trace = trace_context_start();
}

static void enter(metrics *m, choice_record *c, request_stage stage, int64_t now_us)
{
    c->course.spent_us[c->course.stage] += now_us - c->entered_us;
    m->in_stage[c->course.stage]--;
    m->in_stage[stage]++;
    c->course.stage = stage;
    c->entered_us = now_us;
    if (stage > STAGE_QUEUE && !c->began) {
        c->began = true;
        c->computing_us = now_us;
    }
}

/* Milestones that come late change nothing. */
static void advance(metrics *m, choice_record *c, request_stage stage, int64_t now_us)
{
    if (stage > c->course.stage)
        enter(m, c, stage, now_us);
}

void record_generating(request_record *r, const api_request *request, int64_t now_us)
{
    request_summary *s = &r->summary;
    s->n_choices = api_request_n_choices(request);
    memcpy(s->ignored_fields, request->ignored_fields, sizeof s->ignored_fields);
    r->choices = xcalloc(s->n_choices, sizeof *r->choices);
    r->metrics->in_stage[STAGE_READ] += (int64_t)s->n_choices - 1;
    for (size_t i = 0; i < s->n_choices; i++) {
        choice_record *c = &r->choices[i];
        c->entered_us = s->arrival_us;
        c->n_prompt = api_request_prompt(request, i)->tokens.count;
        c->leads_prompt = i % request->n == 0;
        s->usage.prompt += c->leads_prompt ? c->n_prompt : 0;
        enter(r->metrics, c, STAGE_QUEUE, now_us);
    }
}

void record_attempt(request_record *r, size_t choice, const attempt_event *event, int64_t now_us)
{
    metrics *m = r->metrics;
    choice_record *c = &r->choices[choice];
    c->course.route = event->route;
    switch (event->milestone) {
    case ATTEMPT_PLACED:
        c->predicted_tokens = event->predicted_tokens;
        break;
    case ATTEMPT_COMPUTING:
        advance(m, c, STAGE_PREFILL, now_us);
        break;
    case ATTEMPT_COMPUTED:
        advance(m, c, event->route.prefill ? STAGE_TRANSFER : STAGE_DECODE, now_us);
        break;
    case ATTEMPT_TRANSFERRED:
        advance(m, c, STAGE_DECODE, now_us);
        break;
    case ATTEMPT_BROKE:
        m->failovers[event->cause]++;
        r->summary.n_failovers++;
        c->attempt_spoke = false;
        enter(m, c, STAGE_QUEUE, now_us);
        break;
    }
}

static void count_cache_hit(request_record *r, const choice_record *c, uint32_t n_cached, history_slot *slot)
{
    metrics *m = r->metrics;
    uint32_t n_hit = MIN(n_cached, c->n_prompt);
    m->queried_tokens += c->n_prompt;
    m->hit_tokens += n_hit;
    m->predicted_tokens += c->predicted_tokens;
    m->overpredicted_tokens += c->predicted_tokens - MIN(c->predicted_tokens, n_hit);
    if (!c->leads_prompt)
        return;
    r->summary.predicted_tokens += c->predicted_tokens;
    slot->prompt_tokens += c->n_prompt;
    slot->cached_tokens += n_hit;
    slot->predicted_tokens += c->predicted_tokens;
}

static void count_first_token(request_record *r, choice_record *c, history_slot *slot, int64_t now_us)
{
    request_summary *s = &r->summary;
    int64_t waited_us = now_us - s->arrival_us;
    if (s->first_token_us < 0) {
        s->first_token_us = waited_us;
        r->metrics->prompt_tokens += s->usage.prompt;
    }
    c->first_us = now_us;
    histogram_add(&r->metrics->first_token, waited_us);
    delay_tally_add(&slot->first_token, waited_us);
}

static void count_tokens(request_record *r, choice_record *c, const reply_usage *usage, history_slot *slot)
{
    metrics *m = r->metrics;
    reply_usage *known = &r->summary.usage;
    size_t n_tokens = usage->completion - known->completion;
    size_t n_accepted = usage->accepted_drafts - known->accepted_drafts;
    size_t n_rejected = usage->rejected_drafts - known->rejected_drafts;
    *known = *usage;
    c->n_generated += n_tokens;
    m->generated_tokens += n_tokens;
    m->n_draft_steps += n_accepted || n_rejected;
    m->accepted_drafts += n_accepted;
    m->rejected_drafts += n_rejected;
    for (size_t i = 0; i < MIN(n_accepted, MAX_DRAFTS); i++)
        m->accepted_at[i]++;
    slot->generated_tokens += (int64_t)n_tokens;
    slot->accepted_drafts += (int64_t)n_accepted;
    slot->rejected_drafts += (int64_t)n_rejected;
}

void record_output(request_record *r, size_t choice, const Wire__Output *output, generation_route route,
                   const reply_usage *usage, int64_t now_us)
{
    metrics *m = r->metrics;
    choice_record *c = &r->choices[choice];
    history_slot *slot = history_slot_at(&m->history, now_us);
    c->course.route = route;
    if (!c->attempt_spoke) {
        c->attempt_spoke = true;
        c->used_transfer |= route.prefill != 0;
        m->n_transfers += route.prefill != 0;
        advance(m, c, STAGE_DECODE, now_us);
    }
    if (c->n_generated) {
        histogram_add(&m->token_gap, now_us - c->latest_us);
        delay_tally_add(&slot->token_gap, now_us - c->latest_us);
    } else {
        count_first_token(r, c, slot, now_us);
        count_cache_hit(r, c, output->cached_tokens, slot);
    }
    c->latest_us = now_us;
    count_tokens(r, c, usage, slot);
}

static choice_course course_until(const choice_record *c, int64_t now_us)
{
    choice_course course = c->course;
    course.spent_us[course.stage] += now_us - c->entered_us;
    return course;
}

static void end_choice(request_record *r, choice_record *c, finish_reason finish, int64_t now_us)
{
    c->ended = true;
    c->course.finish = finish;
    r->summary.course = course_until(c, now_us);
    r->metrics->in_stage[c->course.stage]--;
    r->metrics->finishes[finish]++;
}

void record_finish(request_record *r, size_t choice, reply_cause cause, int64_t now_us)
{
    metrics *m = r->metrics;
    choice_record *c = &r->choices[choice];
    end_choice(r, c, cause == ENDED_BY_LENGTH ? FINISH_LENGTH : FINISH_STOP, now_us);
    const int64_t *spent_us = r->summary.course.spent_us;
    for (int i = 0; i < N_STAGES; i++)
        if (i != STAGE_TRANSFER || c->used_transfer)
            histogram_add(&m->stage_time[i], spent_us[i]);
    histogram_add(&m->total_time, now_us - r->summary.arrival_us);
    histogram_add(&m->queue_time, c->computing_us - r->summary.arrival_us - spent_us[STAGE_READ]);
    histogram_add(&m->inference_time, now_us - c->computing_us);
    histogram_add(&m->prompt_length, c->n_prompt);
    histogram_add(&m->reply_length, c->n_generated);
    if (!c->n_generated)
        return;
    histogram_add(&m->prefill_time, c->first_us - c->computing_us);
    histogram_add(&m->decode_time, now_us - c->first_us);
    if (c->n_generated > 1)
        histogram_add(&m->time_per_token, (now_us - c->first_us) / (c->n_generated - 1));
}

void record_status(request_record *r, int status, const char *code)
{
    r->summary.status = status;
    r->summary.code = code;
}

/* A stalled reader of the log must not stall the router. A line is shorter than PIPE_BUF, so a pipe that has
 * room takes it whole. */
static void log_request(metrics *m, const request_summary *s)
{
    struct pollfd log = {.fd = m->config.log_fd, .events = POLLOUT};
    if (log.fd < 0)
        return;
    buf_truncate(&m->line, 0);
    summary_write(s, &m->line);
    buf_append_byte(&m->line, '\n');
    if (poll(&log, 1, 0) != 1 || write(log.fd, m->line.data, m->line.length) != (ssize_t)m->line.length)
        m->n_dropped_lines++;
}

static void export_spans(metrics *m, const request_summary *s)
{
    if (!m->config.exporter || !s->trace.sampled)
        return;
    buf_truncate(&m->line, 0);
    spans_write(s, m->config.model_name, &m->line);
    exporter_add(m->config.exporter, &m->line);
}

static request_summary summary_until(const request_record *r, int64_t now_us)
{
    request_summary s = r->summary;
    if (!s.n_choices)
        s.course.spent_us[STAGE_READ] = now_us - s.arrival_us;
    for (size_t i = 0; i < s.n_choices; i++)
        if (!r->choices[i].ended)
            s.course = course_until(&r->choices[i], now_us);
    for (int i = 0; i < N_STAGES; i++)
        s.total_us += s.course.spent_us[i];
    return s;
}

void record_end(request_record *r, int64_t now_us)
{
    metrics *m = r->metrics;
    if (!r->summary.status)
        r->summary.status = STATUS_CLIENT_LEFT;
    request_outcome outcome = outcome_of_status(r->summary.status);
    for (size_t i = 0; i < r->summary.n_choices; i++)
        if (!r->choices[i].ended)
            end_choice(r, &r->choices[i], outcome == OUTCOME_CANCELLED ? FINISH_ABORT : FINISH_ERROR, now_us);
    m->in_stage[STAGE_READ] -= !r->summary.n_choices;
    m->outcomes[outcome]++;
    request_summary whole = summary_until(r, now_us);
    log_request(m, &whole);
    /* Strangers must not be able to push real requests off the page, or out of the traces. */
    if (outcome != OUTCOME_UNAUTHORIZED) {
        history_add(&m->history, &whole, now_us);
        export_spans(m, &whole);
    }
    TAILQ_REMOVE(&m->live, r, entry);
    free(r->choices);
    free(r);
}

void record_refusal(request_record *r, const api_error *err, int64_t now_us)
{
    record_status(r, err->status, err->code);
    record_end(r, now_us);
}

void records_write_live(const metrics *m, const tenant *viewer, int64_t now_us, buf *out)
{
    const request_record *r = TAILQ_FIRST(&m->live);
    buf_append_byte(out, '[');
    for (size_t i = 0; r && i < MAX_LISTED_LIVE; r = TAILQ_NEXT(r, entry)) {
        if (!summary_is_shown_to(&r->summary, viewer))
            continue;
        request_summary so_far = summary_until(r, now_us);
        json_out_separator(out, i++);
        summary_write(&so_far, out);
    }
    buf_append_byte(out, ']');
}
