/* A rank's endpoint: it sends and receives that rank's share of KV pages, on a thread of its own. Where two
 * owners share pages out differently, a transfer has a leg for each pair of ranks with heads in common.
 *
 * The sender gathers pages into a staging buffer, checksumming them in the same pass. The receiver takes
 * them into its own staging buffer, checks id, length and checksum, and only then scatters. No peer ever
 * holds an address inside a pool, so a late write cannot reach live KV.
 *
 * Calls come from one thread and never block. An id names one transfer at a time, in either direction. Each
 * that was begun ends with exactly one event, whatever happens; the caller keeps its pages referenced until
 * then, and after it they are not touched. */
#pragma once

#include "backend/backend.h"
#include "base/hmac.h"
#include "base/mailbox.h"
#include "transfer/shard.h"

typedef struct transfer transfer;

enum { TRANSFER_MAX_RECORD_BYTES = 1 << 20 };

typedef enum { TRANSFER_DONE, TRANSFER_FAILED, TRANSFER_CANCELLED } transfer_outcome;

typedef struct {
    uint64_t id;
    transfer_outcome outcome; /* a sender's DONE means that the receiver has checked and stored it all */
    error cause;              /* when FAILED */
    void *record;             /* a receiver's DONE: what transfer_send_last was given; the reader frees it */
    size_t record_bytes;
} transfer_event;

typedef struct {
    backend *backend;
    page_store store;
    row_split split;
    state_split state;
    layer_split layers;
    int rank, n_ranks; /* in its owner; 0 and 0 also stand for one */
    digest layout;     /* peers must have the same */
    cluster_key key;   /* and the same, or none */
    const char *host;  /* a local address, whose interface carries KV; a wildcard allows any */
    bool over_nccl;    /* else pages go over UCX too */
    bool shares_gpu;   /* with a peer, which NCCL must be talked into */

    /* Or NULL. It takes the events, on the transfer thread, in the place of transfer_events. */
    void (*report)(void *context, transfer_event event);
    void *report_context;

    /* 0 for the defaults. */
    size_t message_bytes; /* rounded down to whole pages, but at least one; peers must have the same */
    int stall_ms;         /* how long a peer may leave a message unanswered */
} transfer_config;

typedef struct {
    uint64_t bytes, busy_us;
} transfer_totals;

enum { TRANSFER_NAME_SIZE = 32 };

/* Before transfer_open, and before the process has other threads; `backend`, `store` and `layout` are not yet
 * needed. Gives the transport's name, which peers must share: "ucx", "nccl 2.28.9". */
bool transfer_prepare(const transfer_config *config, char name[TRANSFER_NAME_SIZE], error *err);

transfer *transfer_open(const transfer_config *config, error *err);

/* Drops unfinished transfers, and events that were not read. */
void transfer_close(transfer *t);

/* Holds transfer_event items. */
mailbox *transfer_events(transfer *t);

/* These three may be called from any thread. */
const void *transfer_address(const transfer *t, size_t *length); /* an owner's is its ranks', end to end */
const char *transfer_describe(const transfer *t);                /* "ucx 1.22, GPU memory" */
transfer_totals transfer_get_totals(const transfer *t);

/* Receiver: the transfer `id` will fill these pages, in order, of which the last `n_sliding` are the parts of
 * a window. The list is copied. Data for any other id is refused. There is no deadline before the first byte,
 * since the sender may be queueing. */
void transfer_expect(transfer *t, uint64_t id, const int32_t *pages, int n_pages, int n_sliding);

/* Sender: begins a transfer to the owner `peer`; connections are kept and reused. */
void transfer_begin(transfer *t, uint64_t id, uint64_t peer, const void *address, size_t address_length);

/* The next pages, whose contents are final. Lists are copied. Calls for an id that has ended are ignored, and
 * it ends at once in a rank whose share another sends. The record goes to the peer's first rank. */
void transfer_send(transfer *t, uint64_t id, const int32_t *pages, int n_pages);
void transfer_send_last(transfer *t, uint64_t id, const int32_t *pages, int n_pages, int n_sliding,
                        const void *record, size_t record_bytes);

/* Either side. The transfer's one event follows promptly, even if the peer is frozen, unless it was already
 * posted. */
void transfer_cancel(transfer *t, uint64_t id);
