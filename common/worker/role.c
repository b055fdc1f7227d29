#include "worker/role.h"

void role_on_message(role *r, const Wire__ToWorker *message, int64_t now_ms)
{
    if (message->body_case != WIRE__TO_WORKER__BODY_CANCEL) {
        r->type->request(r, message, now_ms);
        return;
    }
    sequence *seq = roster_find(&r->requests, message->cancel->id);
    if (seq)
        r->type->cancel(r, seq);
}

void role_on_router_lost(role *r, uint32_t link)
{
    /* Backwards, since cancelling may remove the sequence. */
    for (size_t i = r->requests.ranked.count; i-- > 0;)
        if (r->requests.ranked.items[i]->link == link)
            r->type->cancel(r, r->requests.ranked.items[i]);
}

void role_on_transfer(role *r, const transfer_event *event)
{
    sequence *seq = roster_find(&r->requests, event->id);
    CHECK(seq);
    r->type->transfer_ended(r, seq, event);
}

bool role_enroll(role *r, sequence *seq, const error *invalid)
{
    error refusal = {"the worker is shutting down"};
    if (roster_find(&r->requests, seq->id))
        return false; /* a repeated message; the first one gets the answer */
    if (!invalid && !r->draining && roster_add(&r->requests, seq, &refusal))
        return true;
    role_send_failed(r, seq, !invalid, invalid ? invalid->message : refusal.message);
    return false;
}

void role_send_failed(const role *r, const sequence *seq, bool retry, const char *cause)
{
    Wire__Failed failed = WIRE__FAILED__INIT;
    failed.id = seq->id;
    failed.retry = retry;
    failed.message = (char *)cause;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.body_case = WIRE__TO_ROUTER__BODY_FAILED;
    message.failed = &failed;
    r->setup.io.send(r->setup.io.links, seq->link, &message);
}

void role_hand_off(const role *r, const sequence *seq, int first_page, int end_page,
                   const Wire__Handoff *handoff)
{
    uint8_t *record = xmalloc(wire__handoff__get_packed_size(handoff) + 1);
    size_t length = wire__handoff__pack(handoff, record);
    r->setup.io.send_last(r->setup.io.sender, seq->id, seq->pages.items + first_page, end_page - first_page,
                          record, length);
    free(record);
}

void role_report_hand_off(const role *r, const sequence *seq, const transfer_event *event)
{
    if (event->outcome != TRANSFER_DONE) {
        role_send_failed(r, seq, true, event->cause.message);
        return;
    }
    Wire__Prefilled prefilled = WIRE__PREFILLED__INIT;
    prefilled.id = seq->id;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.body_case = WIRE__TO_ROUTER__BODY_PREFILLED;
    message.prefilled = &prefilled;
    r->setup.io.send(r->setup.io.links, seq->link, &message);
}
