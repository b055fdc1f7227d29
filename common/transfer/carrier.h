/* What the transfer protocol needs of a network. A carrier joins processes by links, and delivers each link's
 * messages in order. A message is a small header and perhaps a payload, which stays with the sender until the
 * receiver names a buffer for it. All calls come from the transfer thread, and only `wait` blocks. */
#pragma once

#include "transfer/transfer.h"

enum { CARRIER_MAX_HEADER_BYTES = 288 }; /* the protocol's, and a carrier's that wraps another */

/* From `send` or `accept` until its CARRIER_MOVED, this struct and its memory are the carrier's and the
 * peer's. That lasts as long as the peer is frozen: no timeout can stop a late write. */
typedef struct {
    void *data;
    size_t bytes; /* never 0 */
    bool on_device;
    int64_t linked_us; /* a carrier may say when it finished connecting, which is not time spent moving */
} carrier_payload;

typedef enum {
    CARRIER_MESSAGE,
    CARRIER_MOVED, /* a payload is ours again */
    CARRIER_LOST   /* the peer is gone, and the link with it; may repeat */
} carrier_event_kind;

typedef struct {
    carrier_event_kind kind;
    uint64_t link; /* MESSAGE and LOST */

    uint8_t header[CARRIER_MAX_HEADER_BYTES]; /* MESSAGE */
    size_t header_bytes;
    void *offer; /* its payload, if any, to be accepted or declined once, even if the link is lost */
    size_t offer_bytes;

    carrier_payload *payload; /* MOVED */
    const char *failure;      /* LOST, and MOVED unless it went well; static text */
} carrier_event;

typedef struct carrier carrier;
struct carrier {
    char name[32];     /* "ucx 1.22.0" */
    char routes[160];  /* "tcp/lo cma/memory" */
    bool moves_device; /* payloads may be in the backend's device memory */
    void *address;     /* for peers' `connect` */
    size_t address_length;

    void (*close)(carrier *c);

    /* Returns a link that is never 0 and never used again, or 0. An absent peer may show only as LOST. */
    uint64_t (*connect)(carrier *c, const void *address, size_t length, error *err);

    /* Copies the header; `payload` may be NULL. On a lost link, only the payload's failure comes of it. */
    void (*send)(carrier *c, uint64_t link, const void *header, size_t header_bytes,
                 carrier_payload *payload);

    void (*accept)(carrier *c, void *offer, carrier_payload *into);
    void (*decline)(carrier *c, void *offer);

    /* Does pending work, and returns the next event if there is one. */
    bool (*poll)(carrier *c, carrier_event *event);

    /* Sleeps until `poll` may have work, `fd` is readable or the timeout (-1 for none) has passed. */
    void (*wait)(carrier *c, int fd, int timeout_ms);
};

typedef carrier *carrier_opener(const transfer_config *config, error *err);

carrier *carrier_open_ucx(const transfer_config *config, error *err);
carrier *carrier_open_nccl(const transfer_config *config, error *err);

/* As transfer_open. `open_carrier` runs on the transfer thread. */
transfer *transfer_open_over(carrier_opener *open_carrier, const transfer_config *config, error *err);
