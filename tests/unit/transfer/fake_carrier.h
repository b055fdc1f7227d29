/* A carrier with nothing behind it: the test reads what the protocol asks for, and posts what happens. */
#pragma once

#include "tests/unit/transfer/rig.h"
#include "transfer/wire.h"

typedef struct fake fake;

typedef enum { FAKE_SEND, FAKE_ACCEPT, FAKE_DECLINE } fake_verb;

typedef struct {
    fake_verb verb;
    uint64_t link;
    wire_header header;       /* SEND */
    carrier_payload *payload; /* SEND, perhaps, and ACCEPT */
} fake_call;

/* The fake lives as long as the rig. A sender's links are numbered from 1. */
rig *fake_open(rig_options options, fake **out);

backend *fake_backend(const fake *f);

/* Waits for the protocol's next call, which must be of this kind. */
fake_call fake_await(fake *f, fake_verb verb);

/* Waits until the protocol has dealt with all that was posted, and says whether it made no further call. */
bool fake_is_silent(fake *f);

void fake_post(fake *f, carrier_event event);
void fake_post_message(fake *f, uint64_t link, const wire_header *header, size_t offer_bytes);
void fake_post_moved(fake *f, carrier_payload *payload);
