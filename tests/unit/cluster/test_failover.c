#include <stdio.h>

#include "base/random.h"
#include "router/cluster/pairs.h"
#include "router/cluster/starters.h"
#include "rpc/rpc.h"
#include "tests/unit/cluster/world.h"
#include "tests/unit/unit.h"

/* A reply that is under way, with seconds still to go. */
static fake_client *start_stream(world *w)
{
    world_run(w, 100);
    fake_client *client = world_ask(w, 100, 1000);
    world_run(w, 200);
    assert_true(client->n_tokens > 0);
    return client;
}

static void a_stream_leaves_a_dead_worker_at_once_for_one_of_the_same_class(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_NEVER, 1);
    fake_worker *first = world_add_worker(w, AS_DECODE);
    world_add_worker(w, AS_DECODE)->status.numeric_class = "gpu";
    const fake_worker *kin = world_add_worker(w, AS_DECODE);
    const fake_client *client = start_stream(w);
    assert_int_equal(client->route.decode, first->id);
    first->dead = true;
    world_run(w, 100);
    assert_int_equal(client->route.decode, kin->id);
    assert_string_equal(world_state_of(w, first), "absent");
    world_finish(w);
}

static void a_frozen_worker_is_left_after_the_silence_and_rejoins_empty(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_NEVER, 1);
    fake_worker *first = world_add_worker(w, AS_DECODE), *second = world_add_worker(w, AS_DECODE);
    const fake_client *client = start_stream(w);
    first->frozen = true;
    world_run(w, RPC_SILENCE_MS - 100);
    assert_int_equal(client->route.decode, first->id);
    world_run(w, 200);
    assert_int_equal(client->route.decode, second->id);
    first->frozen = false;
    world_run(w, 100);
    assert_string_equal(world_state_of(w, first), "ready");
    assert_int_equal(first->jobs.count, 0);
    world_finish(w);
}

static void a_stream_waits_for_a_new_worker_but_not_for_ever(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_NEVER, 1);
    fake_worker *first = world_add_worker(w, AS_DECODE);
    const fake_client *client = start_stream(w);
    first->dead = true;
    world_run(w, CLUSTER_WORKER_WAIT_MS - 500);
    fake_worker *second = world_add_worker(w, AS_DECODE);
    world_run(w, 100);
    assert_int_equal(client->route.decode, second->id);
    second->dead = true;
    world_run(w, CLUSTER_WORKER_WAIT_MS + 200);
    assert_true(client->failed);
    assert_int_equal(client->failure, GENERATION_UNAVAILABLE);
    world_finish(w);
}

static fake_worker *add_loading_worker(world *w, Wire__Role role)
{
    fake_worker *fake = world_add_worker(w, role);
    fake->loading = true;
    return fake;
}

static void a_stream_waits_for_as_long_as_a_decode_worker_is_starting(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_NEVER, 1);
    fake_worker *first = world_add_worker(w, AS_DECODE);
    const fake_client *client = start_stream(w);
    first->dead = true;
    fake_worker *second = add_loading_worker(w, AS_DECODE);
    world_run(w, 30 * CLUSTER_WORKER_WAIT_MS);
    second->loading = false;
    world_run(w, RPC_HEARTBEAT_MS + 100);
    assert_int_equal(client->route.decode, second->id);
    second->dead = true;
    add_loading_worker(w, AS_PREFILL);
    world_run(w, CLUSTER_WORKER_WAIT_MS + 200);
    assert_true(client->failed);
    world_finish(w);
}

static void workers_that_keep_dying_as_they_load_are_not_waited_for(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_NEVER, 1);
    fake_worker *fake = world_add_worker(w, AS_DECODE);
    const fake_client *client = start_stream(w);
    for (int life = 0; life <= STARTERS_MAX_FAILURES; life++) {
        assert_false(client->failed);
        fake->dead = true;
        fake = add_loading_worker(w, AS_DECODE);
        world_run(w, 2 * CLUSTER_WORKER_WAIT_MS);
    }
    assert_true(client->failed);
    world_finish(w);
}

static void a_queued_request_keeps_its_place_through_any_number_of_prefill_restarts(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_ALWAYS, 1);
    fake_worker *prefill = world_add_worker(w, AS_PREFILL), *decode = world_add_worker(w, AS_DECODE);
    world_run(w, 100);
    decode->is_full = true;
    const fake_client *client = world_ask(w, 100, 10);
    for (int i = 0; i < 2 * CLUSTER_MAX_ATTEMPTS; i++) {
        fake_worker *successor = world_add_worker(w, AS_PREFILL);
        prefill->status.state = WIRE__WORKER_STATE__WORKER_DRAINING;
        world_run(w, RPC_HEARTBEAT_MS + 100);
        prefill->dead = true;
        world_run(w, 500);
        prefill = successor;
    }
    decode->is_full = false;
    world_run(w, 500);
    assert_true(client->finished);
    assert_int_equal(client->route.prefill, prefill->id);
    assert_int_equal(decode->n_asked, 1);
    assert_int_equal(client->n_broken, 0);
    world_finish(w);
}

static void a_pair_that_cannot_transfer_is_noted_avoided_and_tried_again(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_ALWAYS, 1);
    fake_worker *prefill = world_add_worker(w, AS_PREFILL), *decode = world_add_worker(w, AS_DECODE);
    prefill->cannot_reach = decode->id;
    assert_int_equal(start_stream(w)->route.prefill, 0);
    const worker *seen = cluster_workers(w->cluster)->items[1];
    assert_int_equal(seen->broken_pairs.count, 1);
    assert_int_equal(start_stream(w)->n_broken, 0);
    prefill->cannot_reach = 0;
    world_run(w, PAIR_FIRST_PAUSE_MS);
    assert_int_equal(start_stream(w)->route.prefill, prefill->id);
    assert_int_equal(seen->broken_pairs.count, 0);
    world_finish(w);
}

static void lost_outputs_are_generated_again_however_often(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_NEVER, 1);
    fake_worker *decode = world_add_worker(w, AS_DECODE);
    const fake_client *client = start_stream(w);
    for (int i = 0; i < 2 * CLUSTER_MAX_ATTEMPTS; i++) {
        decode->drops_next_output = true;
        world_run(w, 100);
    }
    world_run(w, 10000);
    assert_int_equal(decode->n_asked, 1 + 2 * CLUSTER_MAX_ATTEMPTS);
    assert_int_equal(client->n_tokens, 1000);
    world_finish(w);
}

static void broken_transfers_move_to_another_prefill_worker_and_then_to_none(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_ALWAYS, 1);
    fake_worker *first = world_add_worker(w, AS_PREFILL), *second = world_add_worker(w, AS_PREFILL);
    world_add_worker(w, AS_DECODE);
    first->breaks_transfers = true;
    assert_int_equal(start_stream(w)->route.prefill, second->id);
    second->breaks_transfers = true;
    assert_int_equal(start_stream(w)->route.prefill, 0);
    world_finish(w);
}

static void only_a_failure_that_may_pass_is_retried_and_only_so_often(void **state)
{
    (void)state;
    for (int for_good = 0; for_good < 2; for_good++) {
        world *w = world_create(SPLIT_NEVER, 1);
        fake_worker *decode = world_add_worker(w, AS_DECODE);
        decode->mood = for_good ? FAILS_FOR_GOOD : FAILS_FOR_NOW;
        world_run(w, 100);
        const fake_client *client = world_ask(w, 10, 10);
        world_run(w, 3000);
        assert_true(client->failed);
        assert_int_equal(client->failure, for_good ? GENERATION_REFUSED : GENERATION_UNAVAILABLE);
        assert_int_equal(decode->n_asked, for_good ? 1 : CLUSTER_MAX_ATTEMPTS);
        world_finish(w);
    }
}

static void leaving_at_any_moment_frees_both_workers(void **state)
{
    (void)state;
    for (int steps = 0; steps < 8; steps++) {
        world *w = world_create(SPLIT_ALWAYS, 1);
        const fake_worker *prefill = world_add_worker(w, AS_PREFILL),
                          *decode = world_add_worker(w, AS_DECODE);
        world_run(w, 100);
        fake_client *client = world_ask(w, 100, 1000);
        world_run(w, steps * STEP_MS);
        client_leave(client);
        world_run(w, STEP_MS);
        assert_int_equal(prefill->jobs.count + decode->jobs.count, 0);
        world_finish(w);
    }
}

static void disturb(world *w, fake_worker **slot, bool may_fail_requests)
{
    fake_worker *fake = *slot;
    switch (random_below(&w->random, may_fail_requests ? 8 : 4)) {
    case 0:
        fake->dead = true;
        *slot = world_add_worker(w, fake->status.role);
        break;
    case 1:
        fake_worker_forget_router(fake);
        break;
    case 2:
        fake->drops_next_output = true;
        break;
    case 3:
        fake->breaks_transfers = !fake->breaks_transfers;
        break;
    case 4:
        fake->frozen = !fake->frozen;
        break;
    case 5:
        fake->mood = random_below(&w->random, 3);
        break;
    case 6:
        fake->status.state = WIRE__WORKER_STATE__WORKER_DRAINING;
        break;
    default:
        client_leave(w->clients.items[random_below(&w->random, w->clients.count)]);
    }
}

/* With only mild faults, and time between them, every request must also succeed. */
static void every_request_ends_once_under_seeded_faults(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 40; seed++) {
        fprintf(stderr, "seed %d\n", (int)seed);
        bool harsh = seed % 2;
        world *w = world_create(seed % 4 < 2 ? SPLIT_ALWAYS : SPLIT_AUTO, seed);
        fake_worker *workers[4];
        for (int i = 0; i < 4; i++) {
            workers[i] = world_add_worker(w, i % 2 ? AS_DECODE : AS_PREFILL);
            workers[i]->status.prefix_cache = true;
        }
        for (int turn = 0; turn < 200; turn++) {
            world_ask_about(w, turn % 3, 1500, 1 + random_below(&w->random, 2000),
                            1 + random_below(&w->random, 100));
            world_run(w, (int64_t)STEP_MS * random_below(&w->random, 8));
            if (turn % (harsh ? 2 : 8) == 0)
                disturb(w, &workers[random_below(&w->random, 4)], harsh);
        }
        world_run(w, 2000);
        for (size_t i = 0; i < w->clients.count; i++)
            assert_true(harsh || w->clients.items[i]->finished);
        world_finish(w);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stream_leaves_a_dead_worker_at_once_for_one_of_the_same_class),
        cmocka_unit_test(a_frozen_worker_is_left_after_the_silence_and_rejoins_empty),
        cmocka_unit_test(a_stream_waits_for_a_new_worker_but_not_for_ever),
        cmocka_unit_test(a_stream_waits_for_as_long_as_a_decode_worker_is_starting),
        cmocka_unit_test(workers_that_keep_dying_as_they_load_are_not_waited_for),
        cmocka_unit_test(a_queued_request_keeps_its_place_through_any_number_of_prefill_restarts),
        cmocka_unit_test(a_pair_that_cannot_transfer_is_noted_avoided_and_tried_again),
        cmocka_unit_test(lost_outputs_are_generated_again_however_often),
        cmocka_unit_test(broken_transfers_move_to_another_prefill_worker_and_then_to_none),
        cmocka_unit_test(only_a_failure_that_may_pass_is_retried_and_only_so_often),
        cmocka_unit_test(leaving_at_any_moment_frees_both_workers),
        cmocka_unit_test(every_request_ends_once_under_seeded_faults),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
