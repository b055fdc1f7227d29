#include "schedule/role.h"

#include "base/macros.h"

enum { STEPS_OF_PIXELS = 4 }; /* enough that the next images arrive while these are computed */

void role_on_message(role *r, const Wire__ToWorker *message, int64_t now_ms)
{
    peers_on_message(r, message);
    if (message->body_case == WIRE__TO_WORKER__BODY_PIXELS) {
        pixel_store_receive(&r->pixels, message->pixels);
    } else if (message->body_case == WIRE__TO_WORKER__BODY_CANCEL) {
        sequence *seq = roster_find(&r->requests, message->cancel->id);
        if (seq)
            r->type->cancel(r, seq);
    } else {
        if (message->body_case == WIRE__TO_WORKER__BODY_FLUSH && r->setup.tiers)
            tiers_flush(r->setup.tiers);
        r->type->request(r, message, now_ms);
    }
}

void role_on_router_lost(role *r, uint32_t link)
{
    peers_on_router_lost(r, link);
    /* Backwards, since cancelling may remove the sequence. */
    for (size_t i = r->requests.ranked.count; i-- > 0;)
        if (r->requests.ranked.items[i]->link == link)
            r->type->cancel(r, r->requests.ranked.items[i]);
}

void role_on_transfer(role *r, const transfer_event *event)
{
    if (peers_on_transfer(r, event))
        return;
    sequence *seq = roster_find(&r->requests, event->id);
    CHECK(seq);
    r->type->transfer_ended(r, seq, event);
}

static void send_failure(const role *r, const sequence *seq, Wire__Failed failed, const char *cause)
{
    failed.id = seq->id;
    failed.message = (char *)cause;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.body_case = WIRE__TO_ROUTER__BODY_FAILED;
    message.failed = &failed;
    r->setup.io.send(r->setup.io.links, seq->link, &message);
}

bool role_enroll(role *r, sequence *seq, const error *invalid)
{
    error refusal;
    if (roster_find(&r->requests, seq->id))
        return false; /* a repeated message; the first one gets the answer */
    if (!invalid && !r->draining && roster_add(&r->requests, seq, &refusal))
        return true;
    if (!invalid && r->draining)
        role_send_preempted(r, seq);
    else
        role_send_failed(r, seq, !invalid, invalid ? invalid->message : refusal.message);
    return false;
}

sequence_standing role_read_standing(const Wire__Standing *given)
{
    if (!given)
        return (sequence_standing){0};
    return (sequence_standing){
        .tenant = given->tenant, .precedence = given->precedence, .priority = given->priority};
}

peer_offer role_read_offer(const Wire__Offer *given)
{
    if (!given)
        return (peer_offer){0};
    return (peer_offer){.lender = given->lender,
                        .n_pages = (int)MIN(given->n_pages, INT32_MAX),
                        .patience_ms = (int)MIN(given->patience_ms, INT32_MAX)};
}

bool role_read_images(sequence *seq, const image_rules *rules, Wire__Image *const *images, size_t count,
                      error *err)
{
    for (size_t i = 0; i < count; i++) {
        const Wire__Image *in = images[i];
        uint64_t n_tokens = (uint64_t)in->n_rows * in->n_columns;
        if (!n_tokens || n_tokens > (uint64_t)rules->max_tokens)
            return FAIL(err, "image %zu has %u by %u tokens, and this worker takes 1 to %d", i + 1,
                        in->n_rows, in->n_columns, rules->max_tokens);
        if (in->position > INT32_MAX || in->content.len != sizeof(digest))
            return FAIL(err, "image %zu is malformed", i + 1);
        prompt_image image = {(int)in->position, (int)in->n_rows, (int)in->n_columns, .pixels = NULL};
        memcpy(&image.content, in->content.data, sizeof image.content);
        vec_push(&seq->images, image);
    }
    return true;
}

void role_gather_pixels(role *r, sequence_vec *prompts)
{
    const role_setup *setup = &r->setup;
    int64_t step_tokens = MAX(setup->rules.images.max_tokens, setup->limits.max_prompt_tokens);
    pixel_source source = {setup->rules.images.token_bytes, STEPS_OF_PIXELS * step_tokens, setup->io.links,
                           setup->io.send};
    pixel_store_gather(&r->pixels, &source, prompts);
}

void role_send_failed(const role *r, const sequence *seq, bool retry, const char *cause)
{
    Wire__Failed failed = WIRE__FAILED__INIT;
    failed.retry = retry;
    send_failure(r, seq, failed, cause);
}

void role_send_preempted(const role *r, const sequence *seq)
{
    Wire__Failed failed = WIRE__FAILED__INIT;
    failed.retry = failed.preempted = true;
    send_failure(r, seq, failed, r->draining ? "the worker is shutting down" : "the reply was preempted");
}

void role_hand_off(const role *r, const sequence *seq, int first_page, int end_page,
                   const Wire__Handoff *handoff)
{
    uint8_t *record = xmalloc(wire__handoff__get_packed_size(handoff) + 1);
    size_t length = wire__handoff__pack(handoff, record);
    page_vec pages = sequence_list_pages(seq, first_page, end_page);
    r->setup.io.send_last(r->setup.io.transfers, seq->id, pages.items, (int)pages.count,
                          sliding_count_listed(seq->sliding.rule, end_page), record, length);
    vec_free(&pages);
    free(record);
}

void role_report_hand_off(const role *r, const sequence *seq, const transfer_event *event)
{
    if (event->outcome != TRANSFER_DONE) {
        Wire__Failed failed = WIRE__FAILED__INIT;
        failed.retry = failed.in_transfer = true;
        send_failure(r, seq, failed, event->cause.message);
        return;
    }
    Wire__Prefilled prefilled = WIRE__PREFILLED__INIT;
    prefilled.id = seq->id;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.body_case = WIRE__TO_ROUTER__BODY_PREFILLED;
    message.prefilled = &prefilled;
    r->setup.io.send(r->setup.io.links, seq->link, &message);
}
