/* Sections: a byte of settings, the start of a transfer header, and a payload, as they reach a receiver and a
 * sender. Each offer is answered once, the transfer ends once, and only its own pages change. */
#include <poll.h>
#include <semaphore.h>

#include "base/vec.h"
#include "tests/fuzz/fuzz.h"
#include "transfer/station.h"

enum { ID = 1, LINK = 1, N_PAGES = 5, PAGE_BYTES = 16, NEVER_MS = 1 << 30, UNTOUCHED = 0x5a };
enum { OTHER_LINK = 1, LINK_IS_LOST = 2, RIGHT_CHECKSUM = 4, OVERTAKES = 8, MOVE_FAILS = 16, CUT_SHORT = 32 };

static const int32_t PAGES[] = {3, 0, 1};
static const rank_share WHOLE = {.rows.count = 1, .state.count = 1};
static const size_t HEADER_BYTES = offsetof(wire_header, reason);

static backend *cpu;

/* The transfer thread's, from `begun` until `played`. */
static struct {
    carrier carrier;
    text_span unplayed;
    VEC(carrier_payload *) moving;
    int n_offers;
    uint8_t settings;
    enum { WAITING, PLAYING, PLAYED } phase;
    sem_t begun, played;
} peer;

static void peer_close(carrier *c)
{
    (void)c;
    CHECK(!peer.n_offers && !peer.moving.count);
    vec_free(&peer.moving);
}

static uint64_t peer_connect(carrier *c, const void *address, size_t length, error *err)
{
    (void)c, (void)address, (void)length, (void)err;
    return LINK;
}

static void peer_send(carrier *c, uint64_t link, const void *header, size_t bytes, carrier_payload *payload)
{
    (void)c;
    CHECK(link && header && bytes == sizeof(wire_header));
    if (payload)
        vec_push(&peer.moving, payload);
}

static void peer_decline(carrier *c, void *offer)
{
    (void)c;
    peer.n_offers--;
    free(offer);
}

static void peer_accept(carrier *c, void *offer, carrier_payload *into)
{
    memcpy(into->data, offer, into->bytes);
    vec_push(&peer.moving, into);
    peer_decline(c, offer);
}

static carrier_event event_from(text_span section)
{
    peer.settings = fuzz_take_byte(&section);
    carrier_event event = {.kind = peer.settings & LINK_IS_LOST ? CARRIER_LOST : CARRIER_MESSAGE,
                           .link = LINK + (peer.settings & OTHER_LINK),
                           .header_bytes = sizeof(wire_header) - (peer.settings & CUT_SHORT),
                           .failure = "lost"};
    wire_header header = {0};
    memcpy(&header, section.data, MIN(section.length, sizeof header));
    if (event.kind == CARRIER_MESSAGE && section.length > HEADER_BYTES) {
        event.offer_bytes = section.length - HEADER_BYTES;
        event.offer = xmemdup(section.data + HEADER_BYTES, event.offer_bytes);
        peer.n_offers++;
    }
    if (peer.settings & RIGHT_CHECKSUM && header.kind == WIRE_END)
        header.checksum = record_checksum(event.offer, event.offer_bytes);
    else if (peer.settings & RIGHT_CHECKSUM && event.offer_bytes && event.offer_bytes % PAGE_BYTES == 0)
        CHECK(cpu->checksum(cpu, event.offer, event.offer_bytes, &header.checksum, &(error){0}));
    memcpy(event.header, &header, sizeof header);
    return event;
}

static bool peer_poll(carrier *c, carrier_event *event)
{
    (void)c;
    if (peer.phase == WAITING) {
        while (sem_wait(&peer.begun) != 0)
            continue;
        peer.phase = PLAYING;
        return false;
    }
    if (peer.moving.count && !(peer.unplayed.length && *peer.unplayed.data & OVERTAKES)) {
        *event = (carrier_event){.kind = CARRIER_MOVED,
                                 .payload = peer.moving.items[--peer.moving.count],
                                 .failure = peer.settings & MOVE_FAILS ? "failed" : NULL};
        return true;
    }
    if (!peer.unplayed.length)
        return false;
    *event = event_from(fuzz_take_section(&peer.unplayed));
    return true;
}

static void peer_wait(carrier *c, int fd, int timeout_ms)
{
    (void)c;
    if (peer.moving.count || peer.unplayed.length)
        return;
    if (peer.phase == PLAYING)
        sem_post(&peer.played);
    peer.phase = PLAYED;
    poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms);
}

static carrier *peer_open(const transfer_config *config, error *err)
{
    (void)config, (void)err;
    peer.carrier = (carrier){.address = "",
                             .close = peer_close,
                             .connect = peer_connect,
                             .send = peer_send,
                             .accept = peer_accept,
                             .decline = peer_decline,
                             .poll = peer_poll,
                             .wait = peer_wait};
    return &peer.carrier;
}

static transfer *begin(bool receives, void *pool)
{
    transfer_config config = {.backend = cpu,
                              .store = {pool, 1, N_PAGES, PAGE_BYTES},
                              .message_bytes = 2 * PAGE_BYTES,
                              .stall_ms = NEVER_MS};
    transfer *t = transfer_open_over(peer_open, &config, &(error){0});
    CHECK(t);
    if (receives) {
        transfer_expect(t, ID, PAGES, COUNT_OF(PAGES), 0);
    } else {
        transfer_begin(t, ID, 1, &(wire_address){.held = WHOLE}, sizeof(wire_address));
        transfer_send_last(t, ID, PAGES, COUNT_OF(PAGES), 0, "record", 6);
    }
    return t;
}

static void play(bool receives, text_span input)
{
    _Alignas(16) uint8_t pool[N_PAGES][PAGE_BYTES], before[N_PAGES][PAGE_BYTES];
    memset(pool, UNTOUCHED, sizeof pool);
    memset(before, UNTOUCHED, sizeof before);
    peer.unplayed = input;
    peer.phase = WAITING;
    peer.settings = 0;
    transfer *t = begin(receives, pool);
    sem_post(&peer.begun);
    while (sem_wait(&peer.played) != 0)
        continue;
    transfer_cancel(t, ID);
    transfer_event event;
    while (!mailbox_take(transfer_events(t), &event))
        poll(&(struct pollfd){mailbox_fd(transfer_events(t)), POLLIN, 0}, 1, -1);
    CHECK(event.id == ID && (event.outcome != TRANSFER_FAILED || *event.cause.message));
    free(event.record);
    CHECK(!mailbox_take(transfer_events(t), &event));
    transfer_close(t);
    for (size_t i = 0; receives && i < COUNT_OF(PAGES); i++)
        memset(pool[PAGES[i]], UNTOUCHED, PAGE_BYTES);
    CHECK(memcmp(pool, before, sizeof pool) == 0);
}

static void run(text_span input)
{
    play(true, input);
    play(false, input);
}

static void add_message(buf *input, wire_header header, size_t payload_bytes)
{
    header.version = WIRE_VERSION;
    header.id = ID;
    buf_append_byte(input, RIGHT_CHECKSUM);
    buf_append(input, &header, HEADER_BYTES);
    buf_format(input, "%*s" CUT, (int)payload_bytes, "");
}

static void setup(void)
{
    CHECK((cpu = backend_open_cpu(NULL, 1, &(error){0})));
    CHECK(sem_init(&peer.begun, 0, 0) == 0 && sem_init(&peer.played, 0, 0) == 0);
    buf input = {0};
    add_message(&input, (wire_header){.kind = WIRE_BEGIN, .from = WHOLE, .to = WHOLE}, 0);
    add_message(&input, (wire_header){.kind = WIRE_PAGES, .n_pages = 2}, 2 * PAGE_BYTES);
    add_message(&input, (wire_header){.kind = WIRE_PAGES, .first_page = 2, .n_pages = 1}, PAGE_BYTES);
    add_message(&input, (wire_header){.kind = WIRE_END, .first_page = 3}, 5);
    fuzz_seed(&input);
    buf_truncate(&input, 0);
    add_message(&input, (wire_header){.kind = WIRE_PROBE}, 0);
    add_message(&input, (wire_header){.kind = WIRE_STORED}, 0);
    fuzz_seed(&input);
    buf_free(&input);
}

FUZZ_PART('t', setup, run, NULL)
