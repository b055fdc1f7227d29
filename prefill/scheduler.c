#include "prefill/scheduler.h"

#include "base/transition.h"
#include "schedule/chunking.h"
#include "schedule/hedging.h"
#include "schedule/packing.h"
#include "schedule/seating.h"

typedef enum { WAITING, COMPUTING, SENDING, CANCELLING } prompt_state; /* all but the first have a transfer */

/* A prompt takes all its pages at once, and the decode worker has reserved its own before, so a prompt that
 * has begun never waits for memory, but briefly as schedule/sliding.h and hedging.h say. */
typedef struct {
    sequence seq;
    prompt_state state;
    uint64_t decode_worker;
    void *address;
    size_t address_length;
    int n_pages_sent; /* or held by the decode worker already */
} prompt;

typedef struct {
    role role;
    sequence_vec computing;
} scheduler;

static void enter(prompt *p, prompt_state state)
{
    static const state_rule STATES[] = {
        [WAITING] = {"waiting", TO(COMPUTING)},
        [COMPUTING] = {"computing", TO(SENDING) | TO(CANCELLING)},
        [SENDING] = {"sending", TO(CANCELLING)},
        [CANCELLING] = {"cancelling", 0},
    };
    p->state = transition(STATES, p->state, state);
}

static void prompt_free(const role *r, prompt *p)
{
    sequence_destroy(&p->seq, r->setup.pool);
    free(p->address);
    free(p);
}

static void retire(role *r, prompt *p)
{
    roster_remove(&r->requests, &p->seq);
    prompt_free(r, p);
}

static role *create(const role_setup *setup)
{
    scheduler *self = xcalloc(1, sizeof *self);
    self->role = (role){.type = &PREFILL_ROLE, .setup = *setup};
    return &self->role;
}

static void destroy(role *r)
{
    while (r->requests.ranked.count)
        retire(r, (prompt *)r->requests.ranked.items[0]);
    roster_free(&r->requests);
    pixel_store_free(&r->pixels);
    peers_free(r);
    vec_free(&((scheduler *)r)->computing);
    free(r);
}

static void on_request(role *r, const Wire__ToWorker *message, int64_t now_ms)
{
    if (message->body_case != WIRE__TO_WORKER__BODY_PREFILL)
        return;
    const Wire__Prefill *asked = message->prefill;
    prompt *p = xmalloc(sizeof *p);
    *p = (prompt){
        .seq = {.id = asked->id,
                .link = message->link,
                .standing = role_read_standing(asked->standing),
                .arrival_ms = now_ms,
                .offer = role_read_offer(asked->offer)},
        .decode_worker = asked->decode_worker,
        .address = xmemdup(asked->transfer_address.data, asked->transfer_address.len),
        .address_length = asked->transfer_address.len,
        .n_pages_sent = (int)asked->held_pages,
    };
    error err;
    bool valid = role_read_images(&p->seq, &r->setup.rules.images, asked->images, asked->n_images, &err) &&
                 sequence_init(&p->seq, &r->setup.rules, asked->prompt, asked->n_prompt, asked->key_root.data,
                               asked->key_root.len, &err) &&
                 (asked->held_pages <= page_key_count(asked->n_prompt) ||
                  FAIL(&err, "%u held pages are more than the prompt can share", asked->held_pages));
    if (!role_enroll(r, &p->seq, valid ? NULL : &err))
        prompt_free(r, p);
}

static void cancel(role *r, sequence *seq)
{
    prompt *p = (prompt *)seq;
    if (p->state == WAITING) {
        retire(r, p);
    } else if (p->state != CANCELLING) {
        enter(p, CANCELLING);
        r->setup.io.cancel(r->setup.io.transfers, seq->id);
    }
}

static void on_transfer_ended(role *r, sequence *seq, const transfer_event *event)
{
    prompt *p = (prompt *)seq;
    if (p->state != CANCELLING)
        role_report_hand_off(r, seq, event);
    retire(r, p);
}

static void send_complete_pages(const role *r, prompt *p)
{
    int n_pages = p->seq.n_computed / PAGE_TOKENS - p->n_pages_sent;
    if (n_pages <= 0)
        return;
    r->setup.io.send_pages(r->setup.io.transfers, p->seq.id, p->seq.pages.items + p->n_pages_sent, n_pages);
    p->n_pages_sent += n_pages;
}

static void hand_off(const role *r, prompt *p)
{
    const sequence *seq = &p->seq;
    Wire__Handoff handoff = WIRE__HANDOFF__INIT;
    handoff.hidden =
        (ProtobufCBinaryData){r->setup.rules.width * sizeof *seq->hidden, (uint8_t *)seq->hidden};
    handoff.cached_tokens = seq->n_cached;
    role_hand_off(r, seq, p->n_pages_sent, (int)seq->pages.count, &handoff);
    enter(p, SENDING);
}

static seat_state seat_state_of(const sequence *seq)
{
    static const seat_state STATES[] = {[WAITING] = SEAT_WANTED,
                                        [COMPUTING] = SEAT_COMPUTING,
                                        [SENDING] = SEAT_KEPT,
                                        [CANCELLING] = SEAT_FREEING};
    return STATES[((const prompt *)seq)->state];
}

static bool try_seat(role *r, sequence *seq, int n_spare_pages)
{
    prompt *p = (prompt *)seq;
    if (!sequence_admit(seq, r->setup.pool, n_spare_pages))
        return false;
    enter(p, COMPUTING);
    r->setup.io.begin(r->setup.io.transfers, seq->id, p->decode_worker, p->address, p->address_length);
    send_complete_pages(r, p);
    return true;
}

static void admit(role *r, int64_t now_ms)
{
    enum {
        CHUNK_PAGES_PER_SEAT = 4
    }; /* left to sliding layers, so that a full pool still takes large chunks */
    seating_rules rules = {.n_slots = ROSTER_MAX_SEQUENCES,
                           .n_spare_pages = CHUNK_PAGES_PER_SEAT * r->setup.rules.sliding.n_parts,
                           .state_of = seat_state_of,
                           .try_seat = try_seat,
                           .displace = seating_send_back};
    seating_admit(r, &rules, now_ms);
}

static void plan(role *r, step *s, int64_t now_ms)
{
    sequence_vec *computing = &((scheduler *)r)->computing;
    admit(r, now_ms);
    computing->count = 0;
    for (size_t i = 0; i < r->requests.ranked.count; i++) {
        sequence *seq = r->requests.ranked.items[i];
        if (((prompt *)seq)->state == COMPUTING && !hedging_rests(seq))
            vec_push(computing, seq);
    }
    role_gather_pixels(r, computing);
    chunking_plan(s, computing, r->setup.pool, chunk_room_of(&r->setup.limits));
    packing_fill(s, &r->requests, r->setup.rules.width);
}

static void commit(role *r, const step *s)
{
    for (size_t i = 0; i < s->chunks.count; i++) {
        const step_chunk *chunk = &s->chunks.items[i];
        prompt *p = (prompt *)packing_commit_chunk(chunk, &r->requests, r->setup.pool, r->setup.rules.width);
        if (chunk->ends_prompt)
            hand_off(r, p);
        else
            send_complete_pages(r, p);
    }
}

const role_type PREFILL_ROLE = {
    .name = "prefill",
    .program = PROGRAM_PREFILL,
    .wire_role = WIRE__ROLE__ROLE_PREFILL,
    .create = create,
    .free = destroy,
    .request = on_request,
    .cancel = cancel,
    .transfer_ended = on_transfer_ended,
    .plan = plan,
    .commit = commit,
};
