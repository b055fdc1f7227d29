/* What makes a worker a prefill or a decode worker. A role is a state machine: it is given messages and the
 * time, plans steps, and acts only through `role_io`, so tests run it without sockets or a model. */
#pragma once

#include "baton.pb-c.h"
#include "grammar/token_loader.h"
#include "group/owner_transfer.h"
#include "options/options.h"
#include "schedule/drafting.h"
#include "schedule/peers.h"
#include "schedule/pixel_store.h"
#include "schedule/roster.h"
#include "schedule/step_timing.h"

typedef struct {
    void *links;
    void (*send)(void *links, uint32_t link, Wire__ToRouter *message);

    /* As in transfer.h. Either role may send and receive. */
    owner_transfer *transfers;
    void (*expect)(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages, int n_sliding);
    void (*begin)(owner_transfer *t, uint64_t id, uint64_t peer, const void *address, size_t address_length);
    void (*send_pages)(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages);
    void (*send_last)(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages, int n_sliding,
                      const void *record, size_t record_bytes);
    void (*cancel)(owner_transfer *t, uint64_t id);
} role_io;

typedef struct {
    role_io io;
    page_pool *pool;
    tiers *tiers; /* below it; without them it also has no peers */
    sequence_rules rules;
    step_limits limits;
    draft_settings drafts;
    int max_stall_ms;          /* of streams, by prompts and replays; 0 for no limit */
    const step_timing *timing; /* of the steps so far; needed with that limit */
    token_loader *tokens;      /* for grammars; may be NULL */
} role_setup;

typedef struct role_type role_type;

/* The first member of each role's own state. */
struct role {
    const role_type *type;
    role_setup setup;
    roster requests;
    pixel_store pixels;
    peers peers;
    bool draining;          /* refuses new requests */
    bool has_streams;       /* among the replies that it is drawing for */
    bool is_beside_streams; /* of other owners in its group, which wait for its steps too */
    uint64_t n_preemptions;
    draft_totals drafts;
};

struct role_type {
    const char *name;
    program program;
    Wire__Role wire_role;

    role *(*create)(const role_setup *setup);
    void (*free)(role *r); /* with whatever requests are left */

    /* Generate, Move and Flush, or Prefill, whichever the role takes; it ignores the others. */
    void (*request)(role *r, const Wire__ToWorker *message, int64_t now_ms);
    /* Ends a request without a word. It stays on the roster while a transfer can touch its pages. */
    void (*cancel)(role *r, sequence *seq);
    void (*transfer_ended)(role *r, sequence *seq, const transfer_event *event);

    /* Fills a cleared step, and packs it. If it stays empty, nothing can be done until a message or an event.
     */
    void (*plan)(role *r, step *s, int64_t now_ms);
    /* Only for a step that `restricts_draws`, while its main layers run. */
    void (*restrict_draws)(role *r, step *s);
    void (*commit)(role *r, const step *s);
};

void role_on_message(role *r, const Wire__ToWorker *message, int64_t now_ms);

/* Whether it may be given the message while a step is under way, which must see no other change. A new
 * request only joins the roster. */
static inline bool role_takes_during_step(const Wire__ToWorker *message)
{
    return message && (message->body_case == WIRE__TO_WORKER__BODY_GENERATE ||
                       message->body_case == WIRE__TO_WORKER__BODY_PREFILL);
}

void role_on_router_lost(role *r, uint32_t link);
void role_on_transfer(role *r, const transfer_event *event);

/* Puts a new request on the roster, or tells its router why not. `invalid` is why it is no good, or NULL. */
bool role_enroll(role *r, sequence *seq, const error *invalid);

/* `given` may be NULL. */
sequence_standing role_read_standing(const Wire__Standing *given);
peer_offer role_read_offer(const Wire__Offer *given);

/* Copies a request's images into its zeroed sequence. */
bool role_read_images(sequence *seq, const image_rules *rules, Wire__Image *const *images, size_t count,
                      error *err);

/* As pixel_store_gather, before each step's chunks are planned. */
void role_gather_pixels(role *r, sequence_vec *prompts);

void role_send_failed(const role *r, const sequence *seq, bool retry, const char *cause);
void role_send_preempted(const role *r, const sequence *seq);

/* Sends a sequence's last pages, from `first_page` up to `end_page`, its state and the record. */
void role_hand_off(const role *r, const sequence *seq, int first_page, int end_page,
                   const Wire__Handoff *handoff);

/* Tells the router how a hand-off that was not cancelled has ended. */
void role_report_hand_off(const role *r, const sequence *seq, const transfer_event *event);
