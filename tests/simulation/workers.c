/* A worker's two threads, as appointments: one tends its sessions, and the other runs its role. */
#include <stdio.h>

#include "decode/reply.h"
#include "tests/simulation/world.h"

static void send_to_routers(void *links, uint32_t link, Wire__ToRouter *message)
{
    sim_worker *w = links;
    message->worker = w->id;
    if (message->body_case == WIRE__TO_ROUTER__BODY_WANT_PIXELS &&
        w->role->type->wire_role == WIRE__ROLE__ROLE_DECODE)
        seen.wants_after_preemption +=
            ((reply *)roster_find(&w->role->requests, message->want_pixels->id))->preempted;
    for (uint32_t router = 0; router < N_ROUTERS; router++)
        if (w->contacts[router].session.id && (link == router || link == EVERY_ROUTER))
            connection_send(w->contacts[router].out, &message->base);
}

static void post(sim_worker *w, int router, Wire__ToWorker *message)
{
    vec_push(&w->mail, (router_event){(uint32_t)router, message});
    after(0, worker_wake, w);
}

void worker_hear(sim_worker *w, int router, Wire__ToWorker *message)
{
    session_verdict verdict =
        w->alive ? session_hear(&w->contacts[router].session, message->session, now_ms()) : SESSION_STALE;
    seen.stale_messages += w->alive && verdict == SESSION_STALE;
    if (verdict == SESSION_REPLACED)
        post(w, router, NULL);
    if (verdict == SESSION_STALE || message->body_case == WIRE__TO_WORKER__BODY_PING)
        rpc_message_free(message);
    else
        post(w, router, message);
}

static void send_status(sim_worker *w, const worker_load *load, int router)
{
    Wire__Property layout = WIRE__PROPERTY__INIT, *layouts = &layout;
    layout.name = "revision";
    layout.value = w->layout;
    Wire__Status fixed = WIRE__STATUS__INIT;
    fixed.protocol = RPC_PROTOCOL;
    fixed.role = w->role->type->wire_role;
    fixed.address = w->address;
    fixed.group = w->n_owners > 1 ? w->group->id : 0;
    fixed.group_size = w->n_owners;
    fixed.model = TOY_NAME;
    fixed.layout = &layouts;
    fixed.n_layout = 1;
    fixed.max_context = w->role->setup.rules.max_context;
    fixed.keys_next_token = w->role->setup.rules.keys_next_token;
    fixed.has_state = world.n_state_pages || world.sliding.n_parts;
    toy_class numerics = w->model.numerics;
    fixed.weights = (char[]){numerics.weights, 0};
    fixed.numeric_class = (char[]){numerics.weights, numerics.kernels, 0};
    worker_describe_cache(&w->role->setup.rules, &fixed);
    status_report report;
    worker_load_report(load, &fixed, router, &report);
    report.status.link = router;
    report.status.epoch = w->contacts[router].session.epoch;
    Wire__ToRouter message = WIRE__TO_ROUTER__INIT;
    message.worker = w->id;
    message.body_case = WIRE__TO_ROUTER__BODY_STATUS;
    message.status = &report.status;
    connection_send(w->contacts[router].out, &message.base);
}

static void tend(void *context)
{
    sim_worker *w = context;
    w->report_due = false;
    if (!w->alive || is_frozen(w))
        return;
    worker_load load;
    worker_load_measure(&load, w->role);
    load.n_cache_events = w->feed.n_events;
    for (int router = 0; router < N_ROUTERS; router++) {
        contact *c = &w->contacts[router];
        if ((c->out->broke || session_is_silent(&c->session, now_ms())) && session_break(&c->session))
            post(w, router, NULL);
        c->out->broke = false;
        send_status(w, &load, router);
    }
}

static void beat(void *context)
{
    sim_worker *w = context;
    tend(w);
    if (w->alive)
        after(RPC_HEARTBEAT_MS, beat, w);
}

static void take_events(sim_worker *w)
{
    for (size_t i = 0; i < w->mail.count; i++) {
        router_event event = w->mail.items[i];
        if (!event.message)
            role_on_router_lost(w->role, event.link);
        else if (event.message->body_case == WIRE__TO_WORKER__BODY_RESYNC)
            cache_feed_send_snapshot(&w->feed, event.link);
        else
            role_on_message(w->role, event.message, now_ms());
        rpc_message_free(event.message);
    }
    for (size_t i = 0; i < w->ended.count; i++) {
        role_on_transfer(w->role, &w->ended.items[i]);
        free(w->ended.items[i].record);
    }
    for (size_t i = 0; i < w->results.count; i++)
        tiers_on_result(w->role->setup.tiers, &w->results.items[i]);
    w->mail.count = w->ended.count = w->results.count = 0;
}

static bool is_deadly(const role *r, const step *s)
{
    for (size_t i = 0; i < s->chunks.count; i++)
        if (roster_find(&r->requests, s->chunks.items[i].seq.id)->tokens.items[0] == DEADLY_TOKEN)
            return true;
    return false;
}

static sim_worker *owner_of(const sim_worker *w, int index)
{
    return world.workers.items[w->group->id - 1 + index];
}

/* A step needs every owner's experts. */
static double group_frozen_until_ms(const sim_worker *w)
{
    double until_ms = 0;
    for (int i = 0; i < w->n_owners; i++)
        until_ms = MAX(until_ms, owner_of(w, i)->frozen_until_ms);
    return until_ms;
}

static void end_step(void *context)
{
    sim_worker *w = context;
    if (w->alive && is_deadly(w->role, &w->step))
        worker_kill(w);
    if (!w->alive)
        return;
    if (world.agenda.now_ms < group_frozen_until_ms(w)) {
        seen.held_up_steps += !is_frozen(w);
        agenda_add(&world.agenda, group_frozen_until_ms(w), end_step, w);
        return;
    }
    if (storm_strikes(400))
        w->model.pages[below(page_pool_counts(w->role->setup.pool).total)].rows[0].spoilt = true;
    while (w->mail.count && role_takes_during_step(w->mail.items[0].message)) {
        role_on_message(w->role, w->mail.items[0].message, now_ms());
        rpc_message_free(w->mail.items[0].message);
        vec_remove(&w->mail, 0);
    }
    toy_run(&w->model, &w->role->requests, &w->role->setup.limits, &w->step);
    w->step.elapsed_ms = 1 + (double)below(4) + (double)w->step.rules.count / (double)(1 + w->id % 8);
    w->role->type->commit(w->role, &w->step);
    seen.looked_up += w->role->drafts.n_accepted[DRAFTER_LOOKUP] > 0;
    cache_feed_flush(&w->feed);
    w->stepping = false;
    worker_wake(w);
}

static void exit_process(sim_worker *w)
{
    w->alive = false;
    for (int router = 0; router < N_ROUTERS; router++)
        if (w->contacts[router].in)
            connection_break(w->contacts[router].in);
}

static void assert_empty(const sim_worker *w)
{
    assert_int_equal(w->role->requests.ranked.count, 0);
    error err;
    assert_false(tiers_use_pool(w->role->setup.tiers) || peers_are_busy(w->role));
    assert_ok(page_pool_audit(w->role->setup.pool, &err), err);
    assert_int_equal(w->sending.count + w->receiving.count, 0);
    assert_int_equal(w->role->pixels.images.count, 0);
}

static void leave_if_drained(const sim_worker *w)
{
    for (int i = 0; i < w->n_owners; i++) {
        const sim_worker *owner = owner_of(w, i);
        if (!owner->role->draining || owner->role->requests.ranked.count || is_frozen(owner) ||
            tiers_use_pool(owner->role->setup.tiers) || peers_are_busy(owner->role))
            return;
    }
    for (int i = 0; i < w->n_owners; i++) {
        assert_empty(owner_of(w, i));
        exit_process(owner_of(w, i));
    }
}

static size_t count_parked(const sim_worker *w)
{
    size_t count = 0;
    for (size_t i = 0; i < w->role->requests.ranked.count; i++)
        count += w->role->requests.ranked.items[i]->parked.count > 0;
    return count;
}

static void note_hedges(const sim_worker *w)
{
    for (size_t i = 0; i < w->role->requests.ranked.count; i++) {
        const sequence *seq = w->role->requests.ranked.items[i];
        seen.hedged_with_state += seq->hedge.fetch && seq->n_computed && world.n_state_pages;
        seen.hedged_with_windows += seq->hedge.fetch && seq->n_computed && world.sliding.n_parts;
    }
}

/* Loans are brief, so a fault at a random time would rarely meet one. */
static void strike_lender(void *context)
{
    sim_worker *w = context;
    if (!w->alive || !w->role->peers.lendings.count)
        return;
    if (below(2))
        worker_kill(w);
    else
        worker_freeze(w, world.agenda.now_ms + below(2 * RPC_SILENCE_MS));
}

void worker_wake(void *context)
{
    sim_worker *w = context;
    if (!w->alive || w->stepping)
        return;
    if (is_frozen(w)) {
        agenda_add(&world.agenda, w->frozen_until_ms, worker_wake, w);
        return;
    }
    size_t n_lendings = w->role->peers.lendings.count;
    if (world.leans_on_disk && !w->role->requests.ranked.count && !tiers_are_busy(w->role->setup.tiers)) {
        page_pool_clear(w->role->setup.pool);
        storage_scan(w->role->setup.tiers);
    }
    take_events(w);
    step_clear(&w->step);
    size_t n_parked = count_parked(w);
    w->role->type->plan(w->role, &w->step, now_ms());
    note_hedges(w);
    seen.inheritances += w->role->peers.inheritances.count > 0;
    if (w->role->peers.lendings.count > n_lendings && storm_strikes(30))
        after(below(12), strike_lender, w);
    seen.unparkings += count_parked(w) < n_parked && !w->step.chunks.count && w->step.groups.count;
    cache_feed_flush(&w->feed);
    if (!w->report_due)
        after(4 * REPORT_INTERVAL_MS, tend, w);
    w->report_due = true;
    w->stepping = !step_is_empty(&w->step);
    if (w->stepping) {
        w->step.elapsed_ms = 5 + below(30);
        after((int)w->step.elapsed_ms, end_step, w);
        return;
    }
    if ((tiers_are_busy(w->role->setup.tiers) || peers_are_busy(w->role)) &&
        w->tick_ms <= world.agenda.now_ms)
        agenda_add(&world.agenda, w->tick_ms = world.agenda.now_ms + tiers_tick_ms(w->role->setup.tiers),
                   worker_wake, w);
    leave_if_drained(w);
}

static sim_worker *start_owner(const role_type *type, char layout, toy_class numerics)
{
    sim_worker *w = xcalloc(1, sizeof *w);
    vec_push(&world.workers, w);
    w->id = world.workers.count;
    w->alive = true;
    w->layout[0] = layout;
    w->model.numerics = numerics;
    snprintf(w->address, sizeof w->address, "%zu", world.workers.count);
    for (int router = 0; router < N_ROUTERS; router++)
        w->contacts[router].out = connection_open(w, router, false);
    int n_pages = sliding_pages_for(world.sliding, MAX_PROMPT + MAX_REPLY) + world.n_state_pages +
                  (int)below(20 * (1 + world.sliding.n_parts));
    w->model.pages = xcalloc(n_pages, sizeof *w->model.pages);
    role_setup setup = {.io = {.links = w, .send = send_to_routers},
                        .pool = page_pool_create(n_pages),
                        .rules = {.width = TOY_WIDTH,
                                  .vocab = TOY_VOCAB,
                                  .max_context = MAX_PROMPT + MAX_REPLY,
                                  .keys_next_token = world.n_drafts > 0,
                                  .n_state_pages = world.n_state_pages,
                                  .sliding = world.sliding,
                                  .images = {TOY_IMAGE_TOKEN, TOY_IMAGE_SIDE * TOY_IMAGE_SIDE, 1}},
                        .limits = {.max_drafts = world.n_drafts}};
    setup.rules.prefix_cache = below(4) > 0;
    setup.limits.max_chunks = 1 + (int)below(4);
    setup.limits.max_prompt_tokens = 8 + (int)below(200);
    setup.limits.whole_pages = world.n_state_pages && setup.limits.max_prompt_tokens % 2;
    if (setup.limits.whole_pages)
        setup.limits.max_prompt_tokens = ROUND_UP(setup.limits.max_prompt_tokens, PAGE_TOKENS);
    setup.limits.max_groups = 1 + (int)below(N_CLIENTS);
    setup.limits.max_drawing_rows = setup.limits.max_groups * (1 + (int)below(MAX_GROUP_ROWS));
    setup.limits.max_replay_rows = 1 + (int)below(64);
    static const step_timing UNTIMED;
    setup.timing = &UNTIMED;
    setup.max_stall_ms = 20 * (int)below(3);
    setup.limits.min_drafts = below(2) ? world.n_drafts : 0;
    setup.drafts = (draft_settings){.looks_up = below(3), .n_fixed = below(4) ? 0 : 5, .pads_rows = below(2)};
    transfers_attach(w, &setup.io);
    setup.tiers = storage_attach(w, setup.pool);
    w->role = type->create(&setup);
    w->feed = (cache_feed){
        .pool = setup.pool, .tiers = setup.tiers, .links = w, .send = send_to_routers, .keys_per_message = 4};
    cache_feed_start(&w->feed);
    storage_scan(setup.tiers);
    after(0, beat, w);
    return w;
}

void worker_start(const role_type *type, char layout, toy_class numerics)
{
    int n_owners = below(4) ? 1 : 2 + (int)below(2);
    sim_worker *first = NULL;
    for (int i = 0; i < n_owners; i++) {
        sim_worker *w = start_owner(type, layout, numerics);
        w->group = first = first ? first : w;
        w->n_owners = n_owners;
    }
}

static void restart(void *context)
{
    const sim_worker *dead = context;
    worker_start(dead->role->type, dead->layout[0], dead->model.numerics);
}

void worker_kill(sim_worker *w)
{
    for (int i = 0; i < w->n_owners; i++) {
        seen.deaths_while_lending += owner_of(w, i)->role->peers.lendings.count > 0;
        exit_process(owner_of(w, i));
        for (int router = 0; router < N_ROUTERS; router++)
            if (below(2))
                connection_break(owner_of(w, i)->contacts[router].out);
    }
    seen.group_deaths += w->n_owners > 1;
    if (!w->role->draining)
        after(100 + below(3000), restart, w);
}

void worker_freeze(sim_worker *w, double until_ms)
{
    w->frozen_until_ms = MAX(w->frozen_until_ms, until_ms);
    agenda_add(&world.agenda, w->frozen_until_ms, worker_wake, w); /* Its group may be waiting to leave. */
}

void worker_drain(sim_worker *w, char next_layout, toy_class next_numerics)
{
    if (w->role->draining || world.agenda.now_ms < group_frozen_until_ms(w))
        return;
    for (int i = 0; i < w->n_owners; i++) {
        owner_of(w, i)->role->draining = true;
        tend(owner_of(w, i));
        after(0, worker_wake, owner_of(w, i));
    }
    worker_start(w->role->type, next_layout, next_numerics);
}

static void worker_destroy(sim_worker *w)
{
    page_pool *pool = w->role->setup.pool;
    seen.preemptions += w->role->n_preemptions;
    peer_totals pages = w->role->peers.totals;
    seen.borrowed += pages.n_borrowed;
    seen.borrowed_with_state += world.n_state_pages ? pages.n_borrowed : 0;
    seen.borrowed_with_windows += w->role->setup.rules.sliding.n_parts ? pages.n_borrowed : 0;
    seen.missed += pages.n_missed;
    w->role->type->free(w->role);
    cache_feed_free(&w->feed);
    tiers_free(w->feed.tiers);
    free(w->slots);
    vec_free(&w->results);
    page_pool_free(pool);
    step_free(&w->step);
    free(w->model.pages);
    vec_free(&w->model.sampled);
    vec_free(&w->model.scores);
    for (size_t i = 0; i < w->mail.count; i++)
        rpc_message_free(w->mail.items[i].message);
    for (size_t i = 0; i < w->ended.count; i++)
        free(w->ended.items[i].record);
    vec_free(&w->mail);
    vec_free(&w->ended);
    idmap_free(&w->sending);
    idmap_free(&w->receiving);
    free(w);
}

void workers_free(void)
{
    for (size_t i = 0; i < world.workers.count; i++) {
        if (world.workers.items[i]->alive)
            assert_empty(world.workers.items[i]);
        worker_destroy(world.workers.items[i]);
    }
    vec_free(&world.workers);
}
