#include "worker/worker.h"

#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/macros.h"
#include "engine/step_images.h"
#include "schedule/prompt_marks.h"
#include "worker/layout.h"
#include "worker/probe.h"
#include "worker/routers.h"
#include "worker/sequence_setup.h"
#include "worker/storage_setup.h"
#include "worker/team.h"

enum { GATHER_US = 2000, AUDIT_INTERVAL_MS = 1000, LAST_WRITES_MS = 3000, NO_TIMEOUT = -1 };
enum { GPU_STALL_MS = 25, CPU_STALL_MS = 250 };

typedef struct {
    uint64_t id;
    char host_name[HOST_NAME_MAX + 1];
    team team;
    probe *probe;
    routers *routers;
    engine engine;
    kv_layout layout;
    transfer_config kv;
    char kv_host[NET_TEXT_SIZE], transport[TRANSFER_NAME_SIZE];
    owner_transfer *transfer;
    page_pool *pool;
    storage *storage; /* may be NULL */
    tiers *tiers;
    role *role;
    step step;
    router_event held_back; /* taken from the mailbox during a step, for after it */
    bool holds_event;
    step_timing timing;
    cache_feed feed;
    int64_t next_audit_ms;
    int64_t leave_by_ms; /* once it has drained, but for writes to the disk */
    bool expects_more;   /* prompts, by the word of the latest */
    bool is_leaving;     /* It has drained, and its group knows. */
    bool may_leave;
} worker;

static atomic_int n_stop_signals;
static vitals engine_vitals;
static int stop_fd = -1; /* wakes the engine thread, whichever thread takes the signal */

static void begin_draining(void)
{
    uint64_t one = 1;
    engine_vitals.draining = true;
    (void)!write(stop_fd, &one, sizeof one);
}

static void drain_with_group(void)
{
    begin_draining();
    team_drain();
}

static void on_stop_signal(int number)
{
    (void)number;
    n_stop_signals++;
    drain_with_group();
}

/* Until the worker is loaded it holds nothing. As a container's first process it has no default action. */
static void on_early_signal(int number)
{
    (void)number;
    _exit(0);
}

static void catch_stop_signals(void)
{
    struct sigaction action = {.sa_handler = on_stop_signal, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGINT, &action, NULL);
}

static void send_to_router(void *links, uint32_t link, Wire__ToRouter *message)
{
    routers_send(links, link, message);
}

static draft_settings choose_draft_settings(const engine *e, const options *flags)
{
    return (draft_settings){.looks_up =
                                flags->draft_tokens &&
                                (flags->drafter == DRAFT_BY_ANY || flags->drafter == DRAFT_BY_LOOKUP) &&
                                !e->limits.min_drafts,
                            .n_fixed = MAX(flags->draft_tokens, 0),
                            .pads_rows = e->backend->is_gpu && flags->graphs};
}

static int choose_max_stall_ms(const engine *e, const options *flags)
{
    return flags->max_stall_ms >= 0 ? flags->max_stall_ms : e->backend->is_gpu ? GPU_STALL_MS : CPU_STALL_MS;
}

static role *create_role(const worker *w, const role_type *type, const options *flags)
{
    const engine *e = &w->engine;
    return type->create(&(role_setup){
        .io = {.links = w->routers,
               .send = send_to_router,
               .transfers = w->transfer,
               .expect = owner_transfer_expect,
               .begin = owner_transfer_begin,
               .send_pages = owner_transfer_send,
               .send_last = owner_transfer_send_last,
               .cancel = owner_transfer_cancel},
        .pool = w->pool,
        .tiers = w->tiers,
        .rules = engine_rules(e, flags),
        .limits = e->limits,
        .drafts = choose_draft_settings(e, flags),
        .max_stall_ms = choose_max_stall_ms(e, flags),
        .timing = &w->timing,
        .tokens = e->tokens,
    });
}

static worker_load current_load(const worker *w)
{
    runner_totals steps = runner_get_totals(w->engine.runner);
    transfer_totals moved = owner_transfer_totals(w->transfer);
    const page_store *store = &w->engine.store;
    worker_load load;
    worker_load_measure(&load, w->role);
    load.n_steps = steps.n_steps;
    load.n_graph_steps = steps.n_graph_steps;
    load.n_shared_keys = steps.n_shared_keys;
    load.transferred_bytes = moved.bytes;
    load.transfer_us = moved.busy_us;
    load.page_bytes = store->n_layers * row_split_whole_piece(&w->engine.split, store);
    load.n_cache_events = w->feed.n_events;
    load.timing = w->timing;
    return load;
}

static void announce(worker *w)
{
    const engine *e = &w->engine;
    Wire__Status status = WIRE__STATUS__INIT;
    status.protocol = RPC_PROTOCOL;
    status.role = w->role->type->wire_role;
    status.pid = (uint32_t)getpid();
    gethostname(w->host_name, HOST_NAME_MAX);
    status.host = w->host_name;
    status.group = w->team.group_id;
    status.group_size = ranks_count(e->owners);
    status.layout = w->layout.properties;
    status.n_layout = w->layout.n_properties;
    status.model = w->layout.model;
    status.weights = (char *)e->weights.text;
    status.cache_plan = w->layout.cache_plan.data;
    status.commit = (char *)e->commit.text;
    status.numeric_class = e->backend->numeric_class;
    status.device = e->backend->name;
    status.transport = (char *)owner_transfer_describe(w->transfer);
    status.transfer_address.data =
        (uint8_t *)owner_transfer_address(w->transfer, &status.transfer_address.len);
    status.max_context = e->limits.max_context;
    status.drafting = e->drafter != NULL;
    status.keys_next_token = e->limits.reads_next_token;
    status.has_state = e->limits.n_state_pages || e->limits.sliding.n_parts;
    worker_describe_cache(&w->role->setup.rules, &status);
    worker_load load = current_load(w);
    routers_start(w->routers, &status, &load);
}

/* Probes are answered while the other ranks are awaited. */
static bool join_team(worker *w, const options *flags, error *err)
{
    if (flags->probe_port && !(w->probe = probe_open(flags->control_host, flags->probe_port, &engine_vitals,
                                                     flags->tp_leader, err)))
        return false;
    bool ok = team_join(&w->team, flags, begin_draining, err);
    w->engine.all = w->team.all;
    return ok;
}

static bool prepare_transfer(worker *w, const options *flags, error *err)
{
    w->kv = (transfer_config){.host = flags->control_host,
                              .key = flags->cluster_key,
                              .over_nccl = flags->transport == TRANSPORT_NCCL,
                              .shares_gpu = flags->shares_gpu};
    return transfer_prepare(&w->kv, w->transport, err);
}

/* Only the leader knows the routers. A rank on another host takes the network that reaches the leader. */
static net_address choose_kv_address(const worker *w)
{
    net_address chosen = w->routers ? routers_kv_address(w->routers) : (net_address){0};
    ranks_tell(w->engine.ranks, RANK_STEPS, &chosen, sizeof chosen);
    char *interface = net_interface_of(&chosen);
    bool is_usable = w->routers || interface || net_is_wildcard(&chosen);
    free(interface);
    return is_usable ? chosen : ranks_own_address(w->engine.ranks);
}

/* In every rank. */
static bool open_engine_and_transfer(worker *w, const role_type *type, const options *flags, error *err)
{
    const engine *e = &w->engine;
    if (!join_team(w, flags, err) ||
        !engine_open(&w->engine, flags, type->wire_role == WIRE__ROLE__ROLE_DECODE, err) ||
        !kv_layout_check_ranks(e, err) || !ranks_agree(e->ranks, "transport", w->transport, err) ||
        !storage_set_up(e, flags, &w->storage, err))
        return false;
    kv_layout_describe(&w->layout, e, w->transport);
    net_address kv_address = choose_kv_address(w);
    w->kv.host = net_format_host(&kv_address, w->kv_host);
    w->kv.backend = e->backend;
    w->kv.store = e->store;
    w->kv.split = e->split;
    w->kv.state = e->state;
    w->kv.layers = e->layers;
    w->kv.layout = w->layout.summary;
    return (w->transfer = owner_transfer_open(e->courier, w->kv, err)) != NULL;
}

static bool worker_open(worker *w, const role_type *type, const options *flags, error *err)
{
    int64_t start_ms = clock_ms();
    const engine *e = &w->engine;
    if (!prepare_transfer(w, flags, err))
        return false;
    w->id = random_id();
    w->routers = routers_open(flags, w->id, type->wire_role, &engine_vitals, err);
    if (!w->routers || !open_engine_and_transfer(w, type, flags, err))
        return false;
    w->pool = page_pool_create(e->store.n_pages);
    w->tiers = storage_create_tiers(w->storage, w->pool);
    w->feed = (cache_feed){.pool = w->pool,
                           .tiers = w->tiers,
                           .links = w->routers,
                           .send = send_to_router,
                           .keys_per_message = CACHE_FEED_KEYS_PER_MESSAGE};
    cache_feed_start(&w->feed);
    w->role = create_role(w, type, flags);
    catch_stop_signals();
    vitals_start(&engine_vitals, flags->step_timeout_s, e->backend->is_gpu);
    log_info("worker %016" PRIx64 " ready in %.2f s on %s: KV for %d tokens%s%s, %s", w->id,
             (double)(clock_ms() - start_ms) / 1000, e->backend->name, e->store.n_pages * PAGE_TOKENS,
             e->drafter ? " with " : "", e->drafter ? e->drafter : "", owner_transfer_describe(w->transfer));
    storage_log(w->storage);
    announce(w);
    return true;
}

static void worker_close(worker *w)
{
    if (w->holds_event)
        rpc_message_free(w->held_back.message);
    routers_close(w->routers);
    courier_stop(w->engine.courier);
    owner_transfer_close(w->transfer);
    if (!storage_close(w->storage)) {
        log_warn("the disk cache does not answer, so this worker does not wait for it");
        _exit(!w->may_leave);
    }
    if (w->role)
        w->role->type->free(w->role);
    step_free(&w->step);
    cache_feed_free(&w->feed);
    tiers_free(w->tiers);
    page_pool_free(w->pool);
    kv_layout_free(&w->layout);
    team_leave();
    engine_close(&w->engine);
    probe_close(w->probe);
    team_close(&w->team);
}

static void note_message(worker *w, const Wire__ToWorker *message)
{
    if (message->body_case == WIRE__TO_WORKER__BODY_GENERATE)
        w->expects_more = message->generate->more_follow;
    else if (message->body_case == WIRE__TO_WORKER__BODY_PREFILL)
        w->expects_more = message->prefill->more_follow;
}

static void take_router_event(worker *w, router_event event)
{
    if (!event.message) {
        role_on_router_lost(w->role, event.link);
        return;
    }
    note_message(w, event.message);
    if (event.message->body_case == WIRE__TO_WORKER__BODY_RESYNC)
        cache_feed_send_snapshot(&w->feed, event.link);
    else if (event.message->body_case == WIRE__TO_WORKER__BODY_DRAIN)
        drain_with_group();
    role_on_message(w->role, event.message, clock_ms());
    rpc_message_free(event.message);
}

static void take_events(worker *w)
{
    storage_deliver(w->storage, w->tiers);
    if (w->holds_event)
        take_router_event(w, w->held_back);
    w->holds_event = false;
    for (router_event event; mailbox_take(routers_events(w->routers), &event);)
        take_router_event(w, event);
    for (transfer_event event; owner_transfer_take(w->transfer, &event); free(event.record))
        role_on_transfer(w->role, &event);
}

typedef struct {
    bool has_events;
    bool is_awaited; /* at a meeting of its group */
} wake_causes;

static wake_causes wait_for_events(const worker *w, int timeout_ms)
{
    enum { N_SOURCES = 4 };
    struct pollfd fds[N_SOURCES + RANK_LIMIT] = {
        {.fd = mailbox_fd(routers_events(w->routers)), .events = POLLIN},
        {.fd = owner_transfer_fd(w->transfer), .events = POLLIN},
        {.fd = storage_fd(w->storage), .events = POLLIN},
        {.fd = stop_fd, .events = POLLIN},
    };
    int n_fds = N_SOURCES + ranks_list_sockets(w->engine.owners, RANK_STEPS, fds + N_SOURCES);
    wake_causes woken = {0};
    poll(fds, n_fds, timeout_ms);
    for (int i = 0; i < n_fds; i++)
        *(i < N_SOURCES ? &woken.has_events : &woken.is_awaited) |= fds[i].revents != 0;
    woken.has_events |= eventfd_read(stop_fd, &(eventfd_t){0}) == 0;
    return woken;
}

/* After a rest, prompts that arrive together share their first step, instead of the first having it alone. */
static void gather_events(worker *w)
{
    w->expects_more = false;
    take_events(w);
    if (!w->expects_more || !step_is_empty(&w->step))
        return;
    for (int64_t end_us = clock_us() + GATHER_US; w->expects_more && clock_us() < end_us; take_events(w))
        wait_for_events(w, 1);
}

/* A clock that stands still while it waits for the rest of its group. */
static int64_t own_time_us(const worker *w)
{
    return clock_us() - exchange_waited_us(w->engine.exchange);
}

static void report_load(worker *w)
{
    cache_feed_flush(&w->feed);
    worker_load load = current_load(w);
    routers_report(w->routers, &load);
}

/* Prompts are checked and hashed, and grammars opened, while the device computes. Messages keep their order.
 */
static void take_requests_during_step(worker *w)
{
    while (!w->holds_event && runner_is_busy(w->engine.runner)) {
        if (!mailbox_take(routers_events(w->routers), &w->held_back))
            continue;
        w->holds_event = !role_takes_during_step(w->held_back.message);
        if (!w->holds_event)
            take_router_event(w, w->held_back);
    }
}

static bool compute_step(worker *w, error *err)
{
    runner *device = w->engine.runner;
    step *s = &w->step;
    /* A CPU computes as it is submitted to, and a large step takes a GPU milliseconds to queue. */
    bool is_queued_at_once = w->engine.backend->is_gpu && !s->chunks.count;
    if (!is_queued_at_once)
        report_load(w);
    if (!runner_submit_layers(device, s, err))
        return false;
    if (s->restricts_draws)
        w->role->type->restrict_draws(w->role, s);
    if (!runner_submit_draws(device, s, err))
        return false;
    if (is_queued_at_once)
        report_load(w);
    take_requests_during_step(w);
    return runner_collect(device, s, err);
}

static bool run_step(worker *w, error *err)
{
    prompt_marks_before_step(w->role, &w->step);
    /* An image is encoded whole, however small the chunks are. */
    vitals_extend(&engine_vitals, step_images_count_whole(&w->step) / w->engine.limits.max_prompt_tokens);
    int64_t start_us = own_time_us(w);
    if (!compute_step(w, err))
        return false;
    w->step.elapsed_ms = (double)(own_time_us(w) - start_us) / 1000;
    step_timing_observe(&w->timing, &w->step);
    prompt_marks_after_step(w->role, &w->step);
    w->role->type->commit(w->role, &w->step);
    /* Routers hear of a prompt's pages before they hear that it is done. */
    cache_feed_flush(&w->feed);
    return true;
}

/* A leak would shrink the pool for good, and with no request here a restart loses none. It walks every page,
 * so a worker that rests between most requests does it only now and then. */
static bool audit_pages(worker *w, error *err)
{
    if (tiers_use_pool(w->tiers) || peers_are_busy(w->role) ||
        (clock_ms() < w->next_audit_ms && !page_pool_counts(w->pool).held))
        return true;
    w->next_audit_ms = clock_ms() + AUDIT_INTERVAL_MS;
    return page_pool_audit(w->pool, err);
}

static void serve_group(worker *w)
{
    vitals_work(&engine_vitals, clock_ms());
    w->may_leave = runner_serve(w->engine.runner, w->is_leaving);
}

/* Until the next event. Meanwhile its experts serve the other owners. */
static void rest(worker *w)
{
    bool ticks = tiers_are_busy(w->tiers) || peers_are_busy(w->role);
    for (wake_causes woken = {0}; !woken.has_events && !w->may_leave;) {
        vitals_rest(&engine_vitals, clock_ms());
        woken = wait_for_events(w, ticks ? tiers_tick_ms(w->tiers) : NO_TIMEOUT);
        woken.has_events |= ticks;
        if (woken.is_awaited)
            serve_group(w);
    }
}

static bool has_last_writes(worker *w)
{
    if (!w->leave_by_ms)
        w->leave_by_ms = clock_ms() + LAST_WRITES_MS;
    return tiers_are_writing(w->tiers) && clock_ms() < w->leave_by_ms;
}

/* A group's owners leave together. */
static void begin_leaving(worker *w)
{
    w->is_leaving = true;
    if (w->engine.exchange)
        serve_group(w);
    else
        w->may_leave = true;
}

static bool worker_run(worker *w, error *err)
{
    role *r = w->role;
    while (n_stop_signals < 2 && !w->may_leave) {
        vitals_work(&engine_vitals, clock_ms());
        r->draining = engine_vitals.draining;
        gather_events(w);
        step_clear(&w->step);
        r->is_beside_streams = exchange_is_beside_streams(w->engine.exchange);
        r->type->plan(r, &w->step, clock_ms());
        exchange_tell_streams(w->engine.exchange, r->has_streams);
        if (!step_is_empty(&w->step)) {
            if (!run_step(w, err))
                return false;
            continue;
        }
        report_load(w);
        bool is_idle = !r->requests.ranked.count;
        if (is_idle && !audit_pages(w, err)) {
            return false;
        } else if (r->draining && is_idle && !w->is_leaving && !has_last_writes(w) && !peers_are_busy(r)) {
            begin_leaving(w);
        } else {
            rest(w);
        }
    }
    return w->may_leave || !w->engine.exchange || FAIL(err, "a second signal has stopped the group");
}

/* The whole life of a rank that is not the leader. */
static bool follow(worker *w, const role_type *type, const options *flags, error *err)
{
    bool ok = prepare_transfer(w, flags, err) && open_engine_and_transfer(w, type, flags, err);
    vitals_start(&engine_vitals, 0, false);
    for (bool dismissed = false; ok && !dismissed;)
        ok = runner_follow(w->engine.runner, &dismissed, err);
    signal(SIGTERM, SIG_IGN); /* There will be no ranks to pass it on to. */
    signal(SIGINT, SIG_IGN);
    return ok;
}

int worker_main(const role_type *type, int argc, char **argv)
{
    options flags;
    error err;
    log_set_name(type->name);
    signal(SIGPIPE, SIG_IGN);
    if (getpid() == 1)
        signal(SIGTERM, on_early_signal);
    options_result parsed = options_parse(type->program, argc, argv, &flags, &err);
    if (parsed == OPTIONS_ANSWERED)
        return 0;
    if (parsed == OPTIONS_INVALID) {
        log_error("%s", err.message);
        return 2;
    }
    stop_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    CHECK(stop_fd >= 0);
    worker w = {0};
    bool ok = team_start(&w.team, &flags, argv, &err) &&
              (flags.tp_rank ? follow(&w, type, &flags, &err)
                             : worker_open(&w, type, &flags, &err) && worker_run(&w, &err));
    if (!ok && w.team.all)
        ranks_fail(w.team.all, &err);
    if (!ok)
        log_error("%s", err.message);
    worker_close(&w);
    return !ok;
}
