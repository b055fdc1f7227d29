/* Whole clusters under seeded faults. Every request ends once, with the right tokens or an error, and every
 * page comes back. BATON_SEED=N replays one seed with its log, and BATON_SEEDS=N runs N of each kind. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "decode/scheduler.h"
#include "prefill/scheduler.h"
#include "tests/simulation/world.h"

enum { DEFAULT_SEEDS = 1000, FAULTS_MS = 14000, DEADLINE_MS = 300000, SETTLING_MS = 25000 };

/* A seed's remainder says what befalls it. */
typedef enum { STORM, UPGRADE, DEADLY_REQUEST, N_KINDS } seed_kind;

sim_world world;
sightings seen;

static char advice[64];
static int real_stderr;

static sim_worker *any_live_worker(void)
{
    size_t n = world.workers.count, first = below(n);
    for (size_t i = 0; i < n; i++)
        if (world.workers.items[(first + i) % n]->alive)
            return world.workers.items[(first + i) % n];
    return NULL;
}

static void drain_one(void *context)
{
    (void)context;
    sim_worker *w = any_live_worker();
    if (!w)
        return;
    toy_class numerics = w->model.numerics;
    if (below(8) == 0)
        numerics.kernels = 'n';
    worker_drain(w, below(4) ? w->layout[0] : 'b', numerics);
}

static void strike(void *context)
{
    sim_worker *w = any_live_worker();
    if (!w)
        return;
    contact *c = &w->contacts[below(N_ROUTERS)];
    double until_ms = world.agenda.now_ms + below(2 * RPC_SILENCE_MS);
    uint32_t fault = below(7);
    if (fault == 0)
        worker_kill(w);
    else if (fault == 1)
        worker_freeze(w, until_ms);
    else if (fault == 2)
        c->cut_until_ms = until_ms;
    else if (fault == 3)
        connection_break(c->out);
    else if (fault == 4 && c->in)
        connection_break(c->in);
    else if (fault == 5)
        cluster_flush(world.routers[below(N_ROUTERS)].cluster);
    else
        drain_one(context);
}

static void assert_routers_idle(void)
{
    for (const sim_router *r = world.routers; r < world.routers + N_ROUTERS; r++) {
        const worker_vec *known = cluster_workers(r->cluster);
        size_t n_alive = 0;
        for (size_t i = 0; i < world.workers.count; i++)
            n_alive += world.workers.items[i]->alive;
        assert_int_equal(known->count, n_alive);
        for (size_t i = 0; i < known->count; i++) {
            const worker *w = known->items[i];
            seen.refusals += w->refusal != NULL;
            assert_true(strcmp(w->status->weights, TOY_WEIGHTS) != 0
                            ? w->refusal != NULL
                            : worker_is_ready(w) && mirror_is_exact(&w->cache));
            assert_int_equal(w->sharing.n_prompts.count, 0);
            assert_true(!w->n_requests && !w->context_tokens && !w->arriving_tokens && !w->claimed.tokens);
        }
    }
}

static void begin_seed(uint64_t seed)
{
    static const split_mode SPLITS[] = {SPLIT_ALWAYS, SPLIT_ALWAYS, SPLIT_AUTO, SPLIT_NEVER};
    static const placement_policy POLICIES[] = {PLACEMENT_COST, PLACEMENT_ROUND_ROBIN, PLACEMENT_PREFIX};
    seed_kind kind = seed % N_KINDS;
    world = (sim_world){.random = seed, .stormy = kind == STORM, .leans_on_disk = seed % 4 == 0};
    world.n_drafts = (int)below(MAX_DRAFTS + 1);
    /* Hedged reads are rare, and hardest with state and windows. */
    uint32_t odds = world.leans_on_disk ? 2 : 1;
    world.n_state_pages = below(3) < odds ? 1 + (int)below(3) : 0;
    if (below(3) < odds)
        world.sliding = (sliding_rule){.n_parts = 1 + (int)below(3), .reach = (int)below(3)};
    world.n_tenants = 1 + (int)below(3);
    toy_class usual = {.weights = *TOY_WEIGHTS, .kernels = 'u'}, prefills = usual;
    if (below(4) == 0)
        prefills.kernels = 'p';
    split_mode split = SPLITS[below(COUNT_OF(SPLITS))];
    network_open(split, POLICIES[below(COUNT_OF(POLICIES))]);
    for (uint32_t n = below(3); n; n--)
        worker_start(&PREFILL_ROLE, 'a', prefills);
    for (uint32_t n = 1 + below(3); n; n--)
        worker_start(&DECODE_ROLE, 'a', usual);
    if (below(4) == 0)
        worker_start(below(2) ? &PREFILL_ROLE : &DECODE_ROLE, 'a',
                     (toy_class){.weights = 'x', .kernels = 'u'});
    clients_start(kind == DEADLY_REQUEST);
    for (uint32_t n = kind == DEADLY_REQUEST ? 0 : below(30); n; n--)
        after(below(FAULTS_MS), kind == STORM ? strike : drain_one, NULL);
}

static void run_seed(uint64_t seed)
{
    snprintf(advice, sizeof advice, "replay with BATON_SEED=%llu\n", (unsigned long long)seed);
    begin_seed(seed);
    while (!clients_are_done() || now_ms() < FAULTS_MS)
        assert_true(agenda_advance(&world.agenda) && now_ms() < DEADLINE_MS);
    for (int64_t settled_ms = now_ms() + SETTLING_MS; now_ms() < settled_ms;)
        agenda_advance(&world.agenda);
    assert_routers_idle();
    network_close();
    transfers_free();
    storage_free();
    workers_free();
    clients_free();
    agenda_free(&world.agenda);
}

static void run_seeds(seed_kind kind)
{
    const char *count = getenv("BATON_SEEDS");
    seen = (sightings){0};
    for (uint64_t i = 0; i < (count ? strtoull(count, NULL, 10) : DEFAULT_SEEDS); i++)
        run_seed(i * N_KINDS + kind);
    *advice = 0;
    assert_true(seen.answers && seen.cancellations && seen.retries && seen.preemptions && seen.accepted &&
                seen.rejected && seen.cached && seen.handoffs && seen.snapshots);
    assert_true(seen.pictured_answers && seen.later_pieces && seen.wants_after_preemption);
    assert_true(seen.window_hits && seen.passed_windows);
    assert_true(seen.mixed_outputs && seen.refusals && seen.looked_up && seen.loads && seen.unparkings &&
                seen.reads);
}

static void every_request_ends_once_and_rightly_whatever_breaks(void **state)
{
    (void)state;
    run_seeds(STORM);
    assert_true(seen.moves && seen.moves_with_state && seen.moves_with_windows && seen.late_pages &&
                seen.stale_messages);
    assert_true(seen.held_up_steps && seen.group_deaths && seen.bad_reads && seen.disk_hangs);
    assert_true(seen.hedged_with_state && seen.hedged_with_windows);
    assert_true(seen.borrowed && seen.borrowed_with_state && seen.borrowed_with_windows);
    assert_true(seen.missed && seen.deaths_while_lending);
    assert_true(seen.errors * 10 < seen.answers);
}

static void a_rolling_upgrade_fails_no_request(void **state)
{
    (void)state;
    run_seeds(UPGRADE);
    assert_true(seen.moves && seen.moves_with_state && seen.inheritances);
}

static void a_request_that_kills_workers_fails_alone_on_its_router(void **state)
{
    (void)state;
    run_seeds(DEADLY_REQUEST);
}

static void one_seed(void **state)
{
    run_seed(strtoull(*state, NULL, 10));
}

static void give_advice(void)
{
    (void)!write(STDOUT_FILENO, advice, strlen(advice));
}

static void on_abort(int number)
{
    (void)number;
    give_advice();
    _exit(1);
}

static int mute_log(void **state)
{
    (void)state;
    int sink = open("/dev/null", O_WRONLY);
    real_stderr = dup(STDERR_FILENO);
    return dup2(sink, STDERR_FILENO) < 0 || close(sink);
}

static int restore_log(void **state)
{
    (void)state;
    give_advice();
    return dup2(real_stderr, STDERR_FILENO) < 0 || close(real_stderr);
}

int main(int argc, char **argv)
{
    char *seed = getenv("BATON_SEED");
    const struct CMUnitTest replay[] = {cmocka_unit_test_prestate(one_seed, seed)};
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(every_request_ends_once_and_rightly_whatever_breaks, mute_log,
                                        restore_log),
        cmocka_unit_test_setup_teardown(a_rolling_upgrade_fails_no_request, mute_log, restore_log),
        cmocka_unit_test_setup_teardown(a_request_that_kills_workers_fails_alone_on_its_router, mute_log,
                                        restore_log),
    };
    if (seed)
        return cmocka_run_group_tests(replay, NULL, NULL);
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    signal(SIGABRT, on_abort);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
