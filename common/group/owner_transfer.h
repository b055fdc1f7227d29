/* An owner's transfers. Each rank has an endpoint of its own, which moves that rank's share of the pages. The
 * leader passes its calls on to all of them, and makes one event of theirs. Page n is page n in every rank.
 *
 * Calls and events are those of transfer.h, on one thread of the leader. */
#pragma once

#include "group/courier.h"
#include "transfer/transfer.h"

typedef struct owner_transfer owner_transfer;

/* In every rank, before the first step. It fills in the rank and the reporting of `config`. */
owner_transfer *owner_transfer_open(courier *c, transfer_config config, error *err);

/* After courier_stop. Accepts NULL. */
void owner_transfer_close(owner_transfer *t);

const void *owner_transfer_address(const owner_transfer *t, size_t *length);
const char *owner_transfer_describe(const owner_transfer *t);

/* As if the leader had moved whole pages, since the others move their shares meanwhile. */
transfer_totals owner_transfer_totals(const owner_transfer *t);

/* Readable when owner_transfer_take may have an event. */
int owner_transfer_fd(const owner_transfer *t);
bool owner_transfer_take(owner_transfer *t, transfer_event *event);

/* Waits until every rank has heard, so that no sender's message can come before. */
void owner_transfer_expect(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages, int n_sliding);

void owner_transfer_begin(owner_transfer *t, uint64_t id, uint64_t peer, const void *address,
                          size_t address_length);
void owner_transfer_send(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages);
void owner_transfer_send_last(owner_transfer *t, uint64_t id, const int32_t *pages, int n_pages,
                              int n_sliding, const void *record, size_t record_bytes);
void owner_transfer_cancel(owner_transfer *t, uint64_t id);
