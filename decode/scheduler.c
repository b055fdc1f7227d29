#include "decode/scheduler.h"

#include "base/macros.h"
#include "decode/drafting/policy.h"
#include "decode/grammar_memo.h"
#include "decode/handoff.h"
#include "decode/pacing.h"
#include "decode/prompt_scoring.h"
#include "decode/reply_caching.h"
#include "schedule/hedging.h"
#include "schedule/packing.h"
#include "schedule/seating.h"

typedef struct {
    role role;
    draft_policy policy;
    drafting_pool drafting;
    constraint_pool constraints;
    grammar_memo grammars;
    score_cache scores;
    pacer pacer;
    history_pool histories;
    sequence_vec prefilling, replaying;
    reply_output *outputs; /* [max_groups] */
    VEC(Wire__Output *) batch;
} scheduler;

static reply *ranked(const role *r, size_t index)
{
    return (reply *)r->requests.ranked.items[index];
}

static void leave_seat(role *r, reply *leaving, bool has_ended)
{
    scheduler *self = (scheduler *)r;
    sampler_release(&leaving->sampler, &self->histories);
    proposal_close(&leaving->drafts, &self->drafting, &leaving->seq, has_ended);
}

static void retire(role *r, reply *ended)
{
    roster_remove(&r->requests, &ended->seq);
    leave_seat(r, ended, true);
    reply_free(ended, r->setup.pool);
}

static role *create(const role_setup *setup)
{
    scheduler *self = xcalloc(1, sizeof *self);
    self->role = (role){.type = &DECODE_ROLE, .setup = *setup};
    draft_policy_init(&self->policy, &setup->limits, setup->drafts);
    drafting_pool_init(&self->drafting, setup->drafts.looks_up, setup->rules.prefix_cache);
    self->constraints =
        (constraint_pool){.tokens = setup->tokens, .n_mask_slots = step_mask_slots(&setup->limits)};
    self->outputs = xcalloc(setup->limits.max_groups, sizeof *self->outputs);
    for (int32_t history = setup->limits.max_groups; history-- > 0;)
        vec_push(&self->histories, history);
    return &self->role;
}

static void destroy(role *r)
{
    scheduler *self = (scheduler *)r;
    while (r->requests.ranked.count)
        retire(r, ranked(r, 0));
    roster_free(&r->requests);
    pixel_store_free(&r->pixels);
    peers_free(r);
    constraint_pool_free(&self->constraints);
    grammar_memo_free(&self->grammars);
    draft_policy_free(&self->policy);
    drafting_pool_free(&self->drafting);
    score_cache_free(&self->scores);
    vec_free(&self->histories);
    vec_free(&self->prefilling);
    vec_free(&self->replaying);
    vec_free(&self->batch);
    free(self->outputs);
    free(self);
}

static void on_generate(role *r, const Wire__Generate *generate, uint32_t link, int64_t now_ms)
{
    Wire__Generate whole = *generate;
    Wire__Constraint recalled;
    if (roster_find(&r->requests, generate->id))
        return; /* a repeated message */
    if (!grammar_memo_complete(&((scheduler *)r)->grammars, link, &whole.constraint, &recalled)) {
        role_send_failed(r, &(sequence){.id = generate->id, .link = link}, true,
                         "the worker lacks the grammar");
        return;
    }
    bool valid;
    error err;
    reply *asked =
        reply_create(&whole, link, &r->setup.rules, &((scheduler *)r)->constraints, now_ms, &valid, &err);
    asked->block_rows = r->setup.limits.block_rows;
    if (!role_enroll(r, &asked->seq, valid ? NULL : &err))
        reply_free(asked, r->setup.pool);
    else
        prompt_scoring_limit_hit(asked, &((scheduler *)r)->scores);
}

static void cancel(role *r, sequence *seq)
{
    reply *cancelled = (reply *)seq;
    const role_io *io = &r->setup.io;
    if (cancelled->state == REPLY_RECEIVING || cancelled->state == REPLY_LEAVING) {
        io->cancel(io->transfers, seq->id);
        reply_enter(cancelled, REPLY_CANCELLING);
    } else if (cancelled->state != REPLY_CANCELLING) {
        retire(r, cancelled);
    }
}

static void on_move(role *r, const Wire__Move *move, uint32_t link)
{
    if (roster_find(&r->requests, move->next_id))
        return; /* a repeated message */
    sequence *seq = roster_find(&r->requests, move->id);
    error err = {"the reply ended before it could move"};
    if (seq && handoff_move_out(r, (reply *)seq, move, &err))
        return;
    role_send_failed(r, &(sequence){.id = move->next_id, .link = link}, true, err.message);
    if (seq)
        cancel(r, seq);
}

static void on_pause(role *r, const Wire__Pause *pause)
{
    sequence *seq = roster_find(&r->requests, pause->id);
    if (!seq || handoff_pause(r, (reply *)seq))
        return;
    role_send_preempted(r, seq);
    cancel(r, seq);
}

static void flush(scheduler *self)
{
    score_cache_free(&self->scores);
    archive_flush(&self->drafting.archive);
}

static void on_request(role *r, const Wire__ToWorker *message, int64_t now_ms)
{
    if (message->body_case == WIRE__TO_WORKER__BODY_GENERATE)
        on_generate(r, message->generate, message->link, now_ms);
    else if (message->body_case == WIRE__TO_WORKER__BODY_PAUSE)
        on_pause(r, message->pause);
    else if (message->body_case == WIRE__TO_WORKER__BODY_MOVE)
        on_move(r, message->move, message->link);
    else if (message->body_case == WIRE__TO_WORKER__BODY_FLUSH)
        flush((scheduler *)r);
}

static void on_transfer_ended(role *r, sequence *seq, const transfer_event *event)
{
    reply *carried = (reply *)seq;
    error err;
    if (carried->state == REPLY_LEAVING) {
        role_report_hand_off(r, seq, event);
    } else if (carried->state == REPLY_RECEIVING) {
        if (handoff_take(r, carried, event, &err))
            return;
        role_send_failed(r, seq, true, err.message);
    }
    retire(r, carried);
}

static void send_reserved(const role *r, const reply *admitted)
{
    Wire__Reserved reserved = WIRE__RESERVED__INIT;
    reserved.id = admitted->seq.id;
    reserved.local = admitted->state == REPLY_PREFILLING;
    reserved.held_pages = admitted->seq.n_computed / PAGE_TOKENS;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.body_case = WIRE__TO_ROUTER__BODY_RESERVED;
    message.reserved = &reserved;
    r->setup.io.send(r->setup.io.links, admitted->seq.link, &message);
}

static bool is_computed_elsewhere(const role *r, const reply *waiting)
{
    const sequence *seq = &waiting->seq;
    if (waiting->preempted || waiting->moves_in)
        return !waiting->preempted;
    return (uint32_t)(seq->n_prompt - sequence_count_cached(seq, r->setup.pool)) > waiting->local_limit &&
           (uint32_t)(seq->n_prompt - hedging_count_expected(r, seq)) > waiting->local_limit;
}

static void begin_prompt(const role *r, reply *admitted)
{
    if (admitted->seq.imported)
        handoff_expect(r, admitted);
    else
        reply_enter(admitted, REPLY_PREFILLING);
    if (!admitted->preempted)
        send_reserved(r, admitted);
}

static seat_state seat_state_of(const sequence *seq)
{
    const reply *seated = (const reply *)seq;
    switch (seated->state) {
    case REPLY_WAITING:
        return SEAT_WANTED;
    case REPLY_RECEIVING:
        return seated->moves_in ? SEAT_KEPT : SEAT_IDLE;
    case REPLY_PAUSED:
    case REPLY_LEAVING:
        return SEAT_KEPT;
    case REPLY_CANCELLING:
        return SEAT_FREEING;
    default:
        return SEAT_COMPUTING;
    }
}

static parking_outcome unpark(const role *r, reply *parked, int n_spare_pages)
{
    parking_outcome outcome = parking_resume(parked->parking, &parked->seq, &r->setup, n_spare_pages);
    if (outcome == PARKING_LACKS_PAGES)
        return outcome;
    parking_end(parked->parking, &parked->seq, r->setup.pool);
    parked->parking = NULL;
    if (outcome == PARKING_RESUMED)
        reply_enter(parked, REPLY_RUNNING);
    return outcome;
}

static bool try_seat(role *r, sequence *seq, int n_spare_pages)
{
    parking_outcome outcome = ((reply *)seq)->parking ? unpark(r, (reply *)seq, n_spare_pages) : PARKING_LOST;
    if (outcome != PARKING_LOST)
        return outcome == PARKING_RESUMED;
    prompt_scoring_limit_hit((reply *)seq, &((scheduler *)r)->scores);
    seq->imported = is_computed_elsewhere(r, (reply *)seq);
    if (!sequence_admit(seq, r->setup.pool, n_spare_pages))
        return false;
    begin_prompt(r, (reply *)seq);
    prompt_scoring_recall(r, (reply *)seq, &((scheduler *)r)->scores); /* before they can be evicted */
    return true;
}

static bool preempt(role *r, sequence *seq)
{
    reply *victim = (reply *)seq;
    if (victim->state == REPLY_RECEIVING)
        return seating_send_back(r, seq);
    if (victim->state == REPLY_RUNNING && !victim->foreign_prompt)
        victim->parking = parking_begin(&r->setup, seq);
    sequence_evict(seq, r->setup.pool);
    leave_seat(r, victim, false);
    reply_enter(victim, REPLY_WAITING);
    victim->preempted = true;
    r->n_preemptions++;
    if (victim->foreign_prompt && r->draining) {
        seq->n_keys = 0; /* No other worker may be left. Its own pages do not fit those keys. */
    } else if (victim->foreign_prompt) {
        role_send_preempted(r, seq);
        retire(r, victim);
    }
    return true;
}

static void admit(role *r, int64_t now_ms)
{
    /* A spare page for each active reply keeps a newcomer from being preempted at once. */
    seating_rules rules = {.n_slots = r->setup.limits.max_groups,
                           .n_spare_pages = 1 + r->setup.rules.sliding.n_parts,
                           .state_of = seat_state_of,
                           .try_seat = try_seat,
                           .displace = preempt};
    seating_admit(r, &rules, now_ms);
}

static bool preempt_below(role *r, size_t index)
{
    if (page_pool_count_pinned(r->setup.pool))
        return false; /* Those come free in a moment. */
    for (size_t i = r->requests.ranked.count - 1; i > index; i--)
        if (seat_state_of(&ranked(r, i)->seq) == SEAT_COMPUTING)
            return preempt(r, &ranked(r, i)->seq);
    return false;
}

/* Pages that a prompt lent to a fetch may only be in the middle of a copy. */
static bool lacks_pages(const role *r, sequence *seq)
{
    if (!hedging_reclaim(seq, r->setup.pool))
        return !tiers_use_pool(r->setup.tiers);
    return !sequence_grow(seq, r->setup.pool, seq->n_computed + 1);
}

/* Replies may have taken the pages that a prompt's sliding layers or its fetch gave back. */
static void keep_prompts_going(role *r)
{
    for (size_t i = 0; i < r->requests.ranked.count; i++)
        while (ranked(r, i)->state == REPLY_PREFILLING && lacks_pages(r, &ranked(r, i)->seq) &&
               preempt_below(r, i))
            ;
}

/* Nobody is preempted to make room for drafts that could be left out. */
static bool find_pages(role *r, size_t index)
{
    reply *next = ranked(r, index);
    if (sequence_grow(&next->seq, r->setup.pool, reply_positions_needed(next)))
        return true;
    next->drafts.n_verified = 0;
    next->drafts.n_made = MIN(next->drafts.n_made, r->setup.limits.min_drafts);
    while (!sequence_grow(&next->seq, r->setup.pool, reply_positions_needed(next)))
        if (!preempt_below(r, index))
            return false;
    return true;
}

/* In order of rank, so a victim is never in the step yet. A reply that gets no pages sits this step out. */
static void plan_groups(role *r, step *s, reply_state state)
{
    scheduler *self = (scheduler *)r;
    bool any_rests = false;
    self->replaying.count = 0;
    for (size_t i = 0; i < r->requests.ranked.count; i++) {
        reply *next = ranked(r, i);
        if (next->state != state)
            continue;
        bool fits = find_pages(r, i);
        if (fits && reply_tokens_to_replay(next))
            vec_push(&self->replaying, &next->seq);
        else if (fits && constraint_rests(&next->constraint))
            any_rests = true;
        else if (fits)
            reply_plan(next, s, &self->histories);
    }
    if (any_rests && step_is_empty(s))
        plan_groups(r, s, state);
}

static void choose_drafts(scheduler *self)
{
    const role *r = &self->role;
    draft_policy *policy = &self->policy;
    policy->bidders.count = 0;
    for (size_t i = 0; i < r->requests.ranked.count; i++) {
        reply *next = ranked(r, i);
        if (next->state != REPLY_RUNNING)
            continue;
        proposal_open(&next->drafts, &self->drafting);
        if (!reply_tokens_to_replay(next))
            vec_push(&policy->bidders, (bidder){.drafts = &next->drafts, .position = next->seq.n_computed});
    }
    if (!policy->bidders.count || !draft_policy_is_on(policy))
        return;
    drafting_pool_begin_step(&self->drafting);
    proposal_bounds bounds = draft_policy_bounds(policy);
    for (size_t i = 0; i < r->requests.ranked.count; i++)
        if (ranked(r, i)->state == REPLY_RUNNING && !reply_tokens_to_replay(ranked(r, i)))
            reply_propose(ranked(r, i), &self->drafting, bounds);
    draft_policy_choose(policy);
}

static void choose_first_drafts(scheduler *self)
{
    for (size_t i = 0; i < self->role.requests.ranked.count; i++) {
        reply *next = ranked(&self->role, i);
        if (next->state != REPLY_STARTING)
            continue;
        proposal_open(&next->drafts, &self->drafting);
        next->drafts.n_made = draft_policy_first_drafts(&self->policy);
    }
}

static void choose_work(role *r, step *s, int64_t now_ms)
{
    scheduler *self = (scheduler *)r;
    admit(r, now_ms);
    constraint_pool_begin_step(&self->constraints);

    /* First tokens need only the head, so they get a short step of their own. */
    s->starting = true;
    choose_first_drafts(self);
    plan_groups(r, s, REPLY_STARTING);
    if (!step_is_empty(s))
        return;
    s->starting = false;
    keep_prompts_going(r);
    choose_drafts(self);
    plan_groups(r, s, REPLY_RUNNING);
    reply_caching_plan(s, &r->requests, r->setup.pool);
    self->prefilling.count = 0;
    for (size_t i = 0; i < r->requests.ranked.count; i++) {
        if (ranked(r, i)->state != REPLY_PREFILLING)
            continue;
        prompt_scoring_recall(r, ranked(r, i), &self->scores);
        if (!hedging_rests(&ranked(r, i)->seq))
            vec_push(&self->prefilling, &ranked(r, i)->seq);
    }
    role_gather_pixels(r, &self->prefilling);
    pacing_plan(&self->pacer, r, s, &self->prefilling, &self->replaying);
}

static void plan(role *r, step *s, int64_t now_ms)
{
    choose_work(r, s, now_ms);
    packing_fill(s, &r->requests, r->setup.rules.width);
}

static void restrict_draws(role *r, step *s)
{
    for (size_t i = 0; i < s->groups.count; i++)
        reply_restrict_draws(reply_find(&r->requests, s->groups.items[i].seq.id), s, &s->groups.items[i]);
}

/* One message for each router. */
static void send_outputs(scheduler *self, int n_outputs)
{
    static const uint32_t SENT = UINT32_MAX;
    for (int first = 0; first < n_outputs; first++) {
        uint32_t link = self->outputs[first].link;
        if (link == SENT)
            continue;
        self->batch.count = 0;
        for (reply_output *out = self->outputs + first; out < self->outputs + n_outputs; out++) {
            if (out->link == link) {
                vec_push(&self->batch, &out->wire);
                out->link = SENT;
            }
        }
        Wire__Outputs outputs = WIRE__OUTPUTS__INIT;
        outputs.outputs = self->batch.items;
        outputs.n_outputs = self->batch.count;
        Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
        message.body_case = WIRE__TO_ROUTER__BODY_OUTPUTS;
        message.outputs = &outputs;
        self->role.setup.io.send(self->role.setup.io.links, link, &message);
    }
}

static void count_drafts(draft_totals *totals, const proposal *drafts, int n_verified, int n_accepted)
{
    for (int i = 0; i < n_verified; i++) {
        totals->n_verified[drafts->drafters[i]]++;
        totals->n_accepted[drafts->drafters[i]] += i < n_accepted;
    }
}

static void commit(role *r, const step *s)
{
    scheduler *self = (scheduler *)r;
    pacing_observe(&self->pacer, &r->setup.limits, s);
    draft_policy_observe(&self->policy, s);
    for (size_t i = 0; i < s->chunks.count; i++) {
        const step_chunk *chunk = &s->chunks.items[i];
        sequence *seq = packing_commit_chunk(chunk, &r->requests, r->setup.pool, r->setup.rules.width);
        if (chunk->ends_prompt)
            reply_finish_prompt((reply *)seq, seq->n_cached);
    }
    for (size_t i = 0; i < s->replays.count; i++)
        packing_commit_chunk(&s->replays.items[i], &r->requests, r->setup.pool, r->setup.rules.width);
    prompt_scoring_commit(r, s, &self->scores);
    int n_outputs = 0;
    for (size_t i = 0; i < s->groups.count; i++) {
        const step_group *group = &s->groups.items[i];
        reply *drawn = reply_find(&r->requests, group->seq.id);
        reply_output *out = &self->outputs[n_outputs];
        if (!reply_commit(drawn, group, r->setup.pool, out)) {
            if (drawn->may_retry)
                sequence_withdraw(&drawn->seq, r->setup.pool);
            if (out->wire.n_tokens) { /* Without drafts they would have gone out in earlier steps. */
                send_outputs(self, n_outputs + 1);
                n_outputs = 0;
            }
            role_send_failed(r, &drawn->seq, drawn->may_retry, drawn->failure.message);
            retire(r, drawn);
        } else if (out->wire.n_tokens) {
            n_outputs++;
            count_drafts(&r->drafts, &drawn->drafts, group->n_rows - 1, (int)out->wire.accepted_drafts);
            if (out->wire.finish != WIRE__FINISH__FINISH_NONE)
                retire(r, drawn);
        }
    }
    send_outputs(self, n_outputs);
}

const role_type DECODE_ROLE = {
    .name = "decode",
    .program = PROGRAM_DECODE,
    .wire_role = WIRE__ROLE__ROLE_DECODE,
    .create = create,
    .free = destroy,
    .request = on_request,
    .cancel = cancel,
    .transfer_ended = on_transfer_ended,
    .plan = plan,
    .restrict_draws = restrict_draws,
    .commit = commit,
};
