#include "decode/handoff.h"

#include "base/macros.h"
#include "schedule/sliding.h"

/* A reply's newest token has no KV yet. */
static int positions_to_receive(const reply *r)
{
    return r->moves_in ? (int)r->seq.tokens.count - 1 : r->seq.n_prompt;
}

void handoff_expect(const role *r, reply *admitted)
{
    sequence *seq = &admitted->seq;
    int end_page = CEIL_DIV(positions_to_receive(admitted), PAGE_TOKENS);
    sliding_expect(seq, end_page);
    page_vec pages = sequence_list_pages(seq, seq->n_computed / PAGE_TOKENS, end_page);
    reply_enter(admitted, REPLY_RECEIVING);
    r->setup.io.expect(r->setup.io.transfers, seq->id, pages.items, (int)pages.count,
                       sliding_count_listed(seq->sliding.rule, end_page));
    vec_free(&pages);
}

static bool take_prompt(const role *r, reply *received, const Wire__Handoff *handoff, error *err)
{
    sequence *seq = &received->seq;
    if (handoff->hidden.len != r->setup.rules.width * sizeof *seq->hidden ||
        handoff->cached_tokens >= (uint32_t)seq->n_prompt)
        return FAIL(err, "the hand-off record does not fit the prompt");
    memcpy(seq->hidden, handoff->hidden.data, handoff->hidden.len);
    reply_finish_prompt(received, (int)handoff->cached_tokens);
    return true;
}

static bool take_reply(const role *r, reply *received, const Wire__Handoff *handoff, error *err)
{
    reply_enter(received, REPLY_RUNNING);
    return reply_resume(received, handoff->later_tokens, handoff->n_later_tokens, &r->setup.rules, err);
}

bool handoff_take(const role *r, reply *received, const transfer_event *event, error *err)
{
    if (event->outcome != TRANSFER_DONE)
        return FAIL(err, "%s", event->cause.message);
    Wire__Handoff *handoff = wire__handoff__unpack(NULL, event->record_bytes, event->record);
    if (!handoff)
        return FAIL(err, "the hand-off record is malformed");
    int n_positions = positions_to_receive(received);
    bool taken = (received->moves_in ? take_reply : take_prompt)(r, received, handoff, err);
    wire__handoff__free_unpacked(handoff, NULL);
    if (!taken)
        return false;
    sequence_advance(&received->seq, r->setup.pool, n_positions);
    return true;
}

static bool has_own_kv(const reply *r)
{
    return (r->state == REPLY_RUNNING || r->state == REPLY_PAUSED) && !(r->foreign_prompt && r->preempted);
}

bool handoff_pause(const role *r, reply *leaving)
{
    if (!has_own_kv(leaving) || leaving->seq.n_computed != (int)leaving->seq.tokens.count - 1)
        return false;
    reply_enter(leaving, REPLY_PAUSED);
    Wire__Pause paused = WIRE__PAUSE__INIT;
    paused.id = leaving->seq.id;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.body_case = WIRE__TO_ROUTER__BODY_PAUSED;
    message.paused = &paused;
    r->setup.io.send(r->setup.io.links, leaving->seq.link, &message);
    return true;
}

static bool can_move(const reply *leaving, const Wire__Move *move, error *err)
{
    const sequence *seq = &leaving->seq;
    if (sequence_forgets(seq) && (int64_t)seq->n_computed != (int64_t)seq->n_prompt + move->n_reserved - 1)
        return FAIL(err, "the reply's state is not at the token from which it is to move");
    if (!move->n_reserved || move->n_reserved > move->n_delivered ||
        move->n_delivered > seq->tokens.count - seq->n_prompt ||
        move->held_pages > page_key_count(seq->n_prompt))
        return FAIL(err, "the move does not fit the reply");
    return (has_own_kv(leaving) && seq->n_computed >= seq->n_prompt + (int)move->n_reserved - 1) ||
           FAIL(err, "the reply was preempted, so it has no KV to move");
}

bool handoff_move_out(role *r, reply *leaving, const Wire__Move *move, error *err)
{
    if (!can_move(leaving, move, err))
        return false;
    const sequence *seq = &leaving->seq;
    int n_known = seq->n_prompt + (int)move->n_reserved;
    Wire__Handoff handoff = WIRE__HANDOFF__INIT;
    handoff.later_tokens = seq->tokens.items + n_known;
    handoff.n_later_tokens = move->n_delivered - move->n_reserved;
    reply_enter(leaving, REPLY_LEAVING);
    roster_rename(&r->requests, &leaving->seq, move->next_id);
    r->setup.io.begin(r->setup.io.transfers, seq->id, move->decode_worker, move->transfer_address.data,
                      move->transfer_address.len);
    role_hand_off(r, seq, (int)move->held_pages, CEIL_DIV(n_known - 1, PAGE_TOKENS), &handoff);
    return true;
}
