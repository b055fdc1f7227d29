/* Workers that share their experts share their pace and their fate. */
#include "rpc/rpc.h"
#include "tests/unit/cluster/world.h"
#include "tests/unit/unit.h"

enum { GROUP = 77, OTHER_GROUP = 78 };

static fake_worker *add_owner(world *w, uint64_t group)
{
    fake_worker *fake = world_add_worker(w, AS_DECODE);
    fake->status.group = group;
    fake->status.group_size = group ? 2 : 1;
    fake->rates.token_ms = 0.1f;
    fake->rates.step_ms = 10;
    fake->rates.stream_ms = 1;
    return fake;
}

static void hear_reports(world *w)
{
    world_run(w, 2 * RPC_HEARTBEAT_MS);
}

static void a_group_is_ready_only_while_all_its_owners_are(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_NEVER, 1);
    fake_worker *first = add_owner(w, GROUP);
    hear_reports(w);
    assert_string_equal(world_state_of(w, first), "waiting");
    assert_false(cluster_is_ready(w->cluster));

    fake_worker *second = add_owner(w, GROUP);
    hear_reports(w);
    assert_string_equal(world_state_of(w, first), "ready");

    second->status.state = WIRE__WORKER_STATE__WORKER_DRAINING;
    hear_reports(w);
    assert_string_equal(world_state_of(w, first), "waiting");
    second->dead = true;
    hear_reports(w);
    assert_string_equal(world_state_of(w, first), "waiting");
    world_finish(w);
}

static void replies_leave_a_group_as_soon_as_one_owner_is_silent(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_NEVER, 1);
    fake_worker *owners[] = {add_owner(w, GROUP), add_owner(w, GROUP)};
    hear_reports(w);
    const fake_client *client = world_ask(w, 10, 2000);
    world_run(w, 100);
    const fake_worker *alone = add_owner(w, 0);
    owners[client->route.decode == owners[0]->id]->frozen = true;
    world_run(w, RPC_SILENCE_MS + RPC_HEARTBEAT_MS);
    assert_int_equal(alone->n_asked, 1);
    world_finish(w);
}

/* Another router's streams load one owner of each group. */
static void a_request_goes_to_the_lighter_owner_of_the_faster_group(void **state)
{
    (void)state;
    static const uint32_t LOADS[][4] = {{0, 40, 10, 20}, {20, 10, 40, 0}, {30, 30, 12, 31}};
    static const uint64_t CHOSEN[] = {3, 2, 3};
    for (size_t i = 0; i < sizeof CHOSEN / sizeof *CHOSEN; i++) {
        world *w = world_create(SPLIT_NEVER, 1);
        for (int owner = 0; owner < 4; owner++)
            add_owner(w, owner < 2 ? GROUP : OTHER_GROUP)->load.n_requests = LOADS[i][owner];
        hear_reports(w);
        const fake_client *client = world_ask(w, 10, 100);
        world_run(w, 100);
        assert_int_equal(client->route.decode, CHOSEN[i]);
        world_finish(w);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_group_is_ready_only_while_all_its_owners_are),
        cmocka_unit_test(replies_leave_a_group_as_soon_as_one_owner_is_silent),
        cmocka_unit_test(a_request_goes_to_the_lighter_owner_of_the_faster_group),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
