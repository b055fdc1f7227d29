#include "tests/unit/transfer/fake_carrier.h"

#include <poll.h>

#include "base/alloc.h"
#include "tests/unit/transfer/checks.h"

struct fake {
    carrier carrier;
    mailbox *events, *calls;
    mailbox *rest_wanted, *at_rest; /* of bytes */
    uint64_t n_links;
    backend *backend;
};

static fake *opening;

static void fake_close(carrier *c)
{
    fake *f = (fake *)c;
    mailbox_free(f->events);
    mailbox_free(f->calls);
    mailbox_free(f->rest_wanted);
    mailbox_free(f->at_rest);
    free(f);
}

static uint64_t fake_connect(carrier *c, const void *address, size_t length, error *err)
{
    (void)address, (void)length, (void)err;
    return ++((fake *)c)->n_links;
}

static void fake_send(carrier *c, uint64_t link, const void *header, size_t header_bytes,
                      carrier_payload *payload)
{
    fake_call call = {.verb = FAKE_SEND, .link = link, .payload = payload};
    memcpy(&call.header, header, header_bytes);
    mailbox_post(((fake *)c)->calls, &call);
}

static void fake_accept(carrier *c, void *offer, carrier_payload *into)
{
    (void)offer;
    mailbox_post(((fake *)c)->calls, &(fake_call){.verb = FAKE_ACCEPT, .payload = into});
}

static void fake_decline(carrier *c, void *offer)
{
    (void)offer;
    mailbox_post(((fake *)c)->calls, &(fake_call){.verb = FAKE_DECLINE});
}

static bool fake_poll(carrier *c, carrier_event *event)
{
    return mailbox_take(((fake *)c)->events, event);
}

static void fake_wait(carrier *c, int fd, int timeout_ms)
{
    fake *f = (fake *)c;
    struct pollfd fds[] = {
        {fd, POLLIN, 0}, {mailbox_fd(f->events), POLLIN, 0}, {mailbox_fd(f->rest_wanted), POLLIN, 0}};
    poll(fds, 3, timeout_ms);
    char byte;
    if (fds[2].revents && poll(fds, 2, 0) == 0 && mailbox_take(f->rest_wanted, &byte))
        mailbox_post(f->at_rest, &byte);
}

static carrier *open_carrier(const transfer_config *config, error *err)
{
    (void)err;
    opening->backend = config->backend;
    return &opening->carrier;
}

rig *fake_open(rig_options options, fake **out)
{
    fake *f = *out = opening = xmalloc(sizeof *f);
    *f = (fake){.carrier = {.address = "",
                            .close = fake_close,
                            .connect = fake_connect,
                            .send = fake_send,
                            .accept = fake_accept,
                            .decline = fake_decline,
                            .poll = fake_poll,
                            .wait = fake_wait},
                .events = mailbox_create(sizeof(carrier_event)),
                .calls = mailbox_create(sizeof(fake_call)),
                .rest_wanted = mailbox_create(1),
                .at_rest = mailbox_create(1)};
    options.carrier = open_carrier;
    return rig_open(options);
}

backend *fake_backend(const fake *f)
{
    return f->backend;
}

static bool take_within(mailbox *box, void *item, int timeout_ms)
{
    poll(&(struct pollfd){mailbox_fd(box), POLLIN, 0}, 1, timeout_ms);
    return mailbox_take(box, item);
}

fake_call fake_await(fake *f, fake_verb verb)
{
    fake_call call;
    assert_true(take_within(f->calls, &call, PATIENCE_MS));
    assert_int_equal(call.verb, verb);
    return call;
}

bool fake_is_silent(fake *f)
{
    char byte = 0;
    mailbox_post(f->rest_wanted, &byte);
    assert_true(take_within(f->at_rest, &byte, PATIENCE_MS));
    return poll(&(struct pollfd){mailbox_fd(f->calls), POLLIN, 0}, 1, 0) == 0;
}

void fake_post(fake *f, carrier_event event)
{
    mailbox_post(f->events, &event);
}

void fake_post_message(fake *f, uint64_t link, const wire_header *header, size_t offer_bytes)
{
    carrier_event event = {.kind = CARRIER_MESSAGE,
                           .link = link,
                           .header_bytes = sizeof *header,
                           .offer = offer_bytes ? f : NULL,
                           .offer_bytes = offer_bytes};
    memcpy(event.header, header, sizeof *header);
    fake_post(f, event);
}

void fake_post_moved(fake *f, carrier_payload *payload)
{
    fake_post(f, (carrier_event){.kind = CARRIER_MOVED, .payload = payload});
}
