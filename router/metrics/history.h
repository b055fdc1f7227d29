/* The last few minutes and the last few requests, in fixed space, for the live page. A zeroed one is empty.
 */
#pragma once

#include "router/metrics/delays.h"
#include "router/metrics/summary.h"

enum {
    HISTORY_SLOT_US = 2000000,
    HISTORY_SLOTS = 150,
    HISTORY_WINDOW_SLOTS = 15, /* of the headline figures */
    HISTORY_RECENT = 100,
    HISTORY_SLOWEST = 20,
};

typedef struct {
    int64_t number; /* of slots since the clock's zero */
    int64_t n_requests, n_failed, prompt_tokens, cached_tokens, predicted_tokens, generated_tokens;
    int64_t accepted_drafts, rejected_drafts;
    delay_tally first_token, token_gap;
} history_slot;

typedef struct {
    history_slot slots[HISTORY_SLOTS];
    request_summary recent[HISTORY_RECENT]; /* a ring */
    size_t n_added;
    request_summary slowest[HISTORY_SLOWEST]; /* to their first token; in no order */
} history;

static inline history_slot *history_slot_at(history *h, int64_t now_us)
{
    int64_t number = now_us / HISTORY_SLOT_US;
    history_slot *slot = &h->slots[number % HISTORY_SLOTS];
    if (slot->number != number)
        *slot = (history_slot){.number = number};
    return slot;
}

/* For a request that has just ended. */
void history_add(history *h, const request_summary *s, int64_t now_us);

/* Appends the JSON members slot_s, window (the latest delays), slots (the whole ones, oldest first), recent
 * (newest first) and slowest.
 */
void history_write(const history *h, const tenant *viewer, int64_t now_us, buf *out);
