#include "router/metrics/history.h"

#include <inttypes.h>

#include "base/macros.h"
#include "router/text/json_out.h"

/* How long it waited for a first token, whether or not one came; -1 if it has no place among the slowest. */
static int64_t slowness_us(const request_summary *s, int64_t now_us)
{
    if (!s->n_choices || now_us - (s->arrival_us + s->total_us) > (int64_t)HISTORY_SLOTS * HISTORY_SLOT_US)
        return -1;
    return s->first_token_us < 0 ? s->total_us : s->first_token_us;
}

void history_add(history *h, const request_summary *s, int64_t now_us)
{
    history_slot *slot = history_slot_at(h, now_us);
    request_outcome outcome = outcome_of_status(s->status);
    slot->n_requests++;
    slot->n_failed += outcome == OUTCOME_FAILED || outcome == OUTCOME_REJECTED;
    h->recent[h->n_added++ % HISTORY_RECENT] = *s;

    request_summary *quickest = h->slowest;
    for (request_summary *kept = h->slowest; kept < h->slowest + HISTORY_SLOWEST; kept++)
        if (slowness_us(kept, now_us) < slowness_us(quickest, now_us))
            quickest = kept;
    if (slowness_us(s, now_us) > slowness_us(quickest, now_us))
        *quickest = *s;
}

static void write_tally(const char *key, const delay_tally *t, buf *out)
{
    buf_format(out, ",\"%s\":", key);
    delay_tally_write(t, out);
}

static void write_slot(const history_slot *s, buf *out)
{
    buf_format(out, "{\"requests\":%" PRId64 ",\"failed\":%" PRId64, s->n_requests, s->n_failed);
    buf_format(out, ",\"prompt\":%" PRId64 ",\"cached\":%" PRId64 ",\"predicted\":%" PRId64, s->prompt_tokens,
               s->cached_tokens, s->predicted_tokens);
    buf_format(out, ",\"generated\":%" PRId64 ",\"accepted\":%" PRId64 ",\"rejected\":%" PRId64,
               s->generated_tokens, s->accepted_drafts, s->rejected_drafts);
    write_tally("first_token", &s->first_token, out);
    write_tally("token_gap", &s->token_gap, out);
    buf_append_byte(out, '}');
}

static void write_slots(const history *h, int64_t now_us, buf *out)
{
    int64_t first = now_us / HISTORY_SLOT_US - (HISTORY_SLOTS - 1);
    for (int64_t number = first; number < first + HISTORY_SLOTS - 1; number++) {
        const history_slot *slot = &h->slots[MAX(number, 0) % HISTORY_SLOTS];
        json_out_separator(out, number - first);
        if (slot->number == number)
            write_slot(slot, out);
        else
            buf_append_text(out, "null");
    }
}

static void write_window(const history *h, int64_t now_us, buf *out)
{
    delay_tally first_token = {0}, token_gap = {0};
    for (const history_slot *slot = h->slots; slot < h->slots + HISTORY_SLOTS; slot++) {
        if (now_us / HISTORY_SLOT_US - slot->number > HISTORY_WINDOW_SLOTS)
            continue;
        delay_tally_merge(&first_token, &slot->first_token);
        delay_tally_merge(&token_gap, &slot->token_gap);
    }
    buf_format(out, "\"window\":{\"seconds\":%d", HISTORY_WINDOW_SLOTS * HISTORY_SLOT_US / 1000000);
    write_tally("first_token", &first_token, out);
    write_tally("token_gap", &token_gap, out);
    buf_append_text(out, "},");
}

void history_write(const history *h, const tenant *viewer, int64_t now_us, buf *out)
{
    write_window(h, now_us, out);
    buf_format(out, "\"slot_s\":%d,\"slots\":[", HISTORY_SLOT_US / 1000000);
    write_slots(h, now_us, out);
    buf_append_text(out, "],\"recent\":[");
    for (size_t age = 0, n_written = 0; age < MIN(h->n_added, HISTORY_RECENT); age++) {
        const request_summary *s = &h->recent[(h->n_added - 1 - age) % HISTORY_RECENT];
        if (summary_is_shown_to(s, viewer)) {
            json_out_separator(out, n_written++);
            summary_write(s, out);
        }
    }
    buf_append_text(out, "],\"slowest\":[");
    for (size_t i = 0, n_written = 0; i < HISTORY_SLOWEST; i++) {
        if (slowness_us(&h->slowest[i], now_us) >= 0 && summary_is_shown_to(&h->slowest[i], viewer)) {
            json_out_separator(out, n_written++);
            summary_write(&h->slowest[i], out);
        }
    }
    buf_append_byte(out, ']');
}
