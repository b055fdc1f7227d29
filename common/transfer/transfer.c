/* The transfer thread, and the calls that post work to it. */
#include "transfer/transfer.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "base/alloc.h"
#include "base/buf.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/macros.h"
#include "transfer/nccl_library.h"
#include "transfer/station.h"
#include "transfer/ucx_context.h"

enum { DEFAULT_STALL_MS = 10000 };

struct transfer {
    station st;
    side *sender, *receiver;
    mailbox *commands;
    char description[256];
    pthread_t thread;

    buf address;

    carrier_opener *open_carrier;
    sem_t started;
    error start_error; /* if `sender` is NULL */
};

static bool start(transfer *t, error *err)
{
    station *st = &t->st;
    backend *b = st->config.backend;
    b->attach_thread(b);
    if (!(st->carrier = t->open_carrier(&st->config, err)))
        return false;
    bool on_device = st->carrier->moves_device;
    if (!(st->staging = staging_create(b, st->message_bytes, on_device, err)))
        return false;
    CHECK(st->carrier->address_length <= UINT16_MAX);
    wire_address own = {.carrier_bytes = (uint16_t)st->carrier->address_length,
                        .on_device = on_device,
                        .held = st->pages.own};
    buf_append(&t->address, &own, sizeof own);
    buf_append(&t->address, st->carrier->address, st->carrier->address_length);
    const char *gpu_staging = on_device ? "GPU" : "pinned host";
    snprintf(t->description, sizeof t->description, "%s, %s memory, %s", st->carrier->name,
             b->is_gpu ? gpu_staging : "host", st->carrier->routes);
    t->sender = sender_create(st);
    t->receiver = receiver_create(st);
    return true;
}

/* Returns false when told to stop. */
static bool take_commands(transfer *t)
{
    command c;
    while (mailbox_take(t->commands, &c)) {
        if (c.kind == COMMAND_STOP)
            return false;
        if (c.kind == COMMAND_EXPECT || c.kind == COMMAND_CANCEL)
            t->receiver->on_command(t->receiver, &c);
        if (c.kind != COMMAND_EXPECT)
            t->sender->on_command(t->sender, &c);
        free(c.pages);
        free(c.data);
    }
    return true;
}

static void handle_message(transfer *t, const carrier_event *event)
{
    wire_header header = {0};
    memcpy(&header, event->header, MIN(event->header_bytes, sizeof header));
    header.reason[sizeof header.reason - 1] = '\0';
    if (event->header_bytes == sizeof header && header.version == WIRE_VERSION) {
        side *end = sender_has_link(t->sender, event->link) ? t->sender : t->receiver;
        end->on_message(end, &header, event);
        return;
    }
    /* Not even its id can be trusted, so deadlines end the transfer that it belonged to. */
    log_warn("dropped a KV message that is malformed or from another version");
    if (event->offer)
        t->st.carrier->decline(t->st.carrier, event->offer);
}

static void handle_event(transfer *t, const carrier_event *event)
{
    if (event->kind == CARRIER_MESSAGE) {
        handle_message(t, event);
    } else if (event->kind == CARRIER_LOST) {
        t->sender->on_lost(t->sender, event->link, event->failure);
        t->receiver->on_lost(t->receiver, event->link, event->failure);
    } else {
        parcel *p = (parcel *)event->payload;
        if (event->failure)
            t->st.payload_was_lost = true;
        else
            station_count(&t->st, p);
        side *end = p->is_incoming ? t->receiver : t->sender;
        if (p->owner)
            end->on_moved(end, p, event->failure);
        staging_return(t->st.staging, p);
    }
}

static void serve(transfer *t)
{
    carrier *c = t->st.carrier;
    for (bool running = true; running;) {
        carrier_event event;
        bool has_event = c->poll(c, &event);
        /* After the poll, so that a message never overtakes the transfer_expect that preceded it. */
        running = take_commands(t);
        if (has_event)
            handle_event(t, &event);
        if (!running)
            break;
        int64_t now_ms = clock_ms(), receiver_ms = t->receiver->advance(t->receiver, now_ms);
        int64_t sender_ms = t->sender->advance(t->sender, now_ms), next_ms = MIN(receiver_ms, sender_ms);
        if (!has_event && next_ms > now_ms)
            c->wait(c, mailbox_fd(t->commands), next_ms == INT64_MAX ? -1 : (int)(next_ms - now_ms));
    }
}

static void *run_thread(void *argument)
{
    transfer *t = argument;
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    pthread_setname_np(pthread_self(), "kv-transfer");

    bool started = start(t, &t->start_error);
    sem_post(&t->started);
    if (started) {
        serve(t);
        t->sender->free(t->sender);
        t->receiver->free(t->receiver);
    }
    if (t->st.carrier)
        t->st.carrier->close(t->st.carrier);
    staging_free(t->st.staging);
    return NULL;
}

static void transfer_free(transfer *t)
{
    transfer_event event;
    while (mailbox_take(t->st.events, &event))
        free(event.record);
    mailbox_free(t->st.events);
    mailbox_free(t->commands);
    vec_free(&t->st.room.spans);
    vec_free(&t->st.room.pages);
    buf_free(&t->address);
    sem_destroy(&t->started);
    free(t);
}

/* The same in every rank of every owner, but for a limit below one of its own pages. */
static size_t choose_message_bytes(const transfer_config *c)
{
    size_t page_bytes =
        c->layers.n_parts ? layer_set_whole_bytes(&c->layers.full) + layer_set_whole_bytes(&c->layers.sliding)
                          : c->store.n_layers * row_split_whole_piece(&c->split, &c->store);
    CHECK(page_bytes > 0);
    size_t n_pages = MAX(1, (c->message_bytes ? c->message_bytes : STAGING_DEFAULT_BYTES) / page_bytes);
    size_t least = MAX(state_split_head_bytes(&c->state), c->store.n_layers * c->store.layer_page_bytes);
    return MAX(n_pages * page_bytes, least);
}

transfer *transfer_open_over(carrier_opener *open_carrier, const transfer_config *config, error *err)
{
    transfer *t = xcalloc(1, sizeof *t);
    station *st = &t->st;
    st->config = *config;
    st->config.stall_ms = config->stall_ms ? config->stall_ms : DEFAULT_STALL_MS;
    int n_state_shards = config->layers.n_parts ? config->split.n_shards : config->state.n_shards;
    st->pages =
        (rank_pages){.store = &st->config.store,
                     .rows = &st->config.split,
                     .state = &st->config.state,
                     .layers = &st->config.layers,
                     .own = {.rows = shard_of_rank(config->split.n_shards, config->rank, config->n_ranks),
                             .state = shard_of_rank(n_state_shards, config->rank, config->n_ranks)}};
    st->message_bytes = choose_message_bytes(config);
    st->events = mailbox_create(sizeof(transfer_event));
    t->commands = mailbox_create(sizeof(command));
    t->open_carrier = open_carrier;
    sem_init(&t->started, 0, 0);

    int code = pthread_create(&t->thread, NULL, run_thread, t);
    if (code) {
        error_set(err, "cannot start the KV transfer thread: %s", strerror(code));
    } else {
        while (sem_wait(&t->started) != 0) {
        }
        if (t->sender)
            return t;
        *err = t->start_error;
        pthread_join(t->thread, NULL);
    }
    transfer_free(t);
    return NULL;
}

bool transfer_prepare(const transfer_config *config, char name[TRANSFER_NAME_SIZE], error *err)
{
    nccl_library library;
    if (!ucx_prepare(config->host, err))
        return false;
    if (config->over_nccl) {
        nccl_set_defaults(config);
        if (!nccl_library_load(&library, "--transport nccl", err))
            return false;
    }
    snprintf(name, TRANSFER_NAME_SIZE, "%s", config->over_nccl ? library.name : "ucx");
    return true;
}

transfer *transfer_open(const transfer_config *config, error *err)
{
    return transfer_open_over(config->over_nccl ? carrier_open_nccl : carrier_open_ucx, config, err);
}

void transfer_close(transfer *t)
{
    if (!t)
        return;
    mailbox_post(t->commands, &(command){.kind = COMMAND_STOP});
    pthread_join(t->thread, NULL);
    transfer_free(t);
}

mailbox *transfer_events(transfer *t)
{
    return t->st.events;
}

const void *transfer_address(const transfer *t, size_t *length)
{
    *length = t->address.length;
    return t->address.data;
}

const char *transfer_describe(const transfer *t)
{
    return t->description;
}

transfer_totals transfer_get_totals(const transfer *t)
{
    return (transfer_totals){.bytes = t->st.total_bytes, .busy_us = t->st.busy_us};
}

static void post(transfer *t, command c, const int32_t *pages, int n_pages, const void *data,
                 size_t data_bytes)
{
    CHECK(n_pages >= 0);
    for (int i = 0; i < n_pages; i++)
        CHECK(pages[i] >= 0 && pages[i] < t->st.config.store.n_pages);
    c.pages = xmemdup(pages, n_pages * sizeof *pages);
    c.n_pages = n_pages;
    c.data = xmemdup(data, data_bytes);
    c.data_bytes = data_bytes;
    mailbox_post(t->commands, &c);
}

void transfer_expect(transfer *t, uint64_t id, const int32_t *pages, int n_pages, int n_sliding)
{
    post(t, (command){.kind = COMMAND_EXPECT, .id = id, .n_sliding = n_sliding}, pages, n_pages, NULL, 0);
}

void transfer_begin(transfer *t, uint64_t id, uint64_t peer, const void *address, size_t address_length)
{
    post(t, (command){.kind = COMMAND_BEGIN, .id = id, .peer = peer}, NULL, 0, address, address_length);
}

void transfer_send(transfer *t, uint64_t id, const int32_t *pages, int n_pages)
{
    post(t, (command){.kind = COMMAND_PAGES, .id = id}, pages, n_pages, NULL, 0);
}

void transfer_send_last(transfer *t, uint64_t id, const int32_t *pages, int n_pages, int n_sliding,
                        const void *record, size_t record_bytes)
{
    post(t, (command){.kind = COMMAND_LAST, .id = id, .n_sliding = n_sliding}, pages, n_pages, record,
         record_bytes);
}

void transfer_cancel(transfer *t, uint64_t id)
{
    post(t, (command){.kind = COMMAND_CANCEL, .id = id}, NULL, 0, NULL, 0);
}
