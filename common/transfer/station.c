#include "transfer/station.h"

#include <string.h>

#include "base/clock.h"
#include "base/macros.h"

void station_send(station *st, uint64_t link, wire_header header, parcel *p)
{
    header.version = WIRE_VERSION;
    header.layout = st->config.layout;
    header.on_device = p && p->payload.on_device;
    st->carrier->send(st->carrier, link, &header, sizeof header, p ? &p->payload : NULL);
}

void station_abort(station *st, uint64_t link, uint64_t id, const char *reason)
{
    wire_header header = {.kind = WIRE_ABORT, .id = id};
    memcpy(header.reason, reason, strnlen(reason, sizeof header.reason - 1));
    station_send(st, link, header, NULL);
}

void station_post(station *st, transfer_event event)
{
    if (st->config.report)
        st->config.report(st->config.report_context, event);
    else
        mailbox_post(st->events, &event);
}

void station_report(station *st, uint64_t id, const error *cause)
{
    transfer_event event = {.id = id, .outcome = cause ? TRANSFER_FAILED : TRANSFER_CANCELLED};
    if (cause)
        event.cause = *cause;
    station_post(st, event);
}

void station_count(station *st, const parcel *p)
{
    /* Parcels overlap, and their common time counts once. */
    int64_t now_us = clock_us();
    int64_t since_us = MAX(p->taken_us, p->payload.linked_us);
    st->busy_us += now_us - MAX(since_us, st->busy_until_us);
    st->busy_until_us = now_us;
    st->total_bytes += p->payload.bytes;
}

uint64_t record_checksum(const void *record, size_t bytes)
{
    uint64_t sum = bytes;
    for (size_t at = 0; at < bytes; at += sizeof sum) {
        uint64_t word = 0;
        memcpy(&word, (const char *)record + at, MIN(sizeof word, bytes - at));
        sum += checksum_word(word, at / sizeof word);
    }
    return sum;
}

bool station_leg(const station *st, rank_share other, bool receives, bool is_state, leg *out, error *err)
{
    shard own = share_part(st->pages.own, is_state), theirs = share_part(other, is_state);
    return leg_between(&st->pages, other, receives, is_state, out) ||
           FAIL(err, "shard %d of %d has no heads for shard %d of %d", own.index, own.count, theirs.index,
                theirs.count);
}

bool station_gather(station *st, const leg *l, const leg_message *m, uint64_t *checksum, error *err)
{
    backend *b = st->config.backend;
    for (int i = 0; i < leg_count_copies(l); i++) {
        page_copy_op op = leg_copy(&st->pages, l, m, i, &st->room);
        if (!b->pages_gather(b, &op, checksum, err))
            return false;
    }
    /* A copy's checksum counts words from its own start. */
    return leg_count_copies(l) == 1 || b->checksum(b, m->staging, m->count * l->page_bytes, checksum, err);
}

bool station_scatter(station *st, const leg *l, const leg_message *m, error *err)
{
    backend *b = st->config.backend;
    for (int i = 0; i < leg_count_copies(l); i++) {
        page_copy_op op = leg_copy(&st->pages, l, m, i, &st->room);
        if (!b->pages_scatter(b, &op, err))
            return false;
    }
    return true;
}
