#include "base/macros.h"
#include "kv/page_key.h"
#include "tests/unit/cluster/world.h"
#include "tests/unit/unit.h"

static generation_route route_of(world *w, size_t n_prompt)
{
    world_run(w, 100);
    const fake_client *client = world_ask(w, n_prompt, 5);
    world_run(w, 200);
    assert_true(client->finished);
    return client->route;
}

static void a_worker_is_ready_only_while_connected_and_not_draining(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_AUTO, 1);
    world_add_worker(w, AS_PREFILL);
    fake_worker *decode = world_add_worker(w, AS_DECODE);
    decode->unreachable = true;
    world_run(w, 100);
    assert_string_equal(world_state_of(w, decode), "connecting");
    assert_false(cluster_is_ready(w->cluster));
    assert_int_equal(cluster_max_context(w->cluster), 0);

    decode->unreachable = false;
    world_run(w, 20);
    assert_string_equal(world_state_of(w, decode), "ready");
    assert_true(cluster_is_ready(w->cluster));

    decode->status.state = WIRE__WORKER_STATE__WORKER_DRAINING;
    world_run(w, 1000);
    assert_string_equal(world_state_of(w, decode), "draining");
    assert_false(cluster_is_ready(w->cluster));
    assert_int_equal(cluster_max_context(w->cluster), WORLD_MAX_CONTEXT);
    world_finish(w);
}

static void a_worker_of_another_protocol_or_model_is_refused_by_that_name(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_AUTO, 1);
    world_add_worker(w, AS_DECODE)->status.protocol++;
    world_add_worker(w, AS_DECODE)->status.model = "other";
    world_run(w, 3000);
    assert_false(cluster_is_ready(w->cluster));
    assert_contains(cluster_workers(w->cluster)->items[0]->refusal, "protocol");
    assert_contains(cluster_workers(w->cluster)->items[1]->refusal, "model is \"other\"");
    /* There is no link on which to answer it. */
    cluster_receive(w->cluster,
                    &(Wire__ToRouter){.worker = 1,
                                      .body_case = WIRE__TO_ROUTER__BODY_RESERVED,
                                      .reserved = &(Wire__Reserved){.id = 7}},
                    w->now_ms);
    world_finish(w);
}

static void a_status_that_cannot_be_copied_is_ignored(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_AUTO, 1);
    const fake_worker *known = world_add_worker(w, AS_DECODE);
    world_run(w, 100);
    Wire__Status status = known->status;
    status.address = "another:1";
    status.base.n_unknown_fields = 1;
    status.base.unknown_fields = &(ProtobufCMessageUnknownField){.tag = 0, .len = 1, .data = (uint8_t[]){0}};
    for (uint64_t id = known->id; id <= known->id + 1; id++)
        cluster_receive(
            w->cluster,
            &(Wire__ToRouter){.worker = id, .body_case = WIRE__TO_ROUTER__BODY_STATUS, .status = &status},
            w->now_ms);
    assert_int_equal(cluster_workers(w->cluster)->count, 1);
    assert_string_equal(cluster_workers(w->cluster)->items[0]->status->address, known->address);
    world_finish(w);
}

static void a_worker_that_could_not_be_dialled_is_tried_again(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_AUTO, 1);
    fake_worker *decode = world_add_worker(w, AS_DECODE);
    decode->status.address = "nowhere:1";
    world_run(w, 100);
    assert_string_equal(world_state_of(w, decode), "refused");
    decode->status.address = decode->address;
    world_run(w, 10000);
    assert_string_equal(world_state_of(w, decode), "ready");
    world_finish(w);
}

static void the_split_mode_and_the_prompt_decide_who_prefills(void **state)
{
    (void)state;
    static const struct {
        split_mode split;
        size_t n_prompt;
        bool remote;
        uint32_t local_limit;
    } CASES[] = {{SPLIT_ALWAYS, 1, true, 0},
                 {SPLIT_NEVER, 3000, false, UINT32_MAX},
                 {SPLIT_AUTO, 1024, false, 1024},
                 {SPLIT_AUTO, 1025, true, 128}};
    for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) {
        world *w = world_create(CASES[i].split, 1);
        const fake_worker *prefill = world_add_worker(w, AS_PREFILL),
                          *decode = world_add_worker(w, AS_DECODE);
        assert_int_equal(route_of(w, CASES[i].n_prompt).prefill, CASES[i].remote ? prefill->id : 0);
        assert_int_equal(decode->local_limit, CASES[i].local_limit);
        world_finish(w);
    }
}

static void workers_whose_layouts_differ_are_never_paired(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_ALWAYS, 1);
    world_add_worker(w, AS_PREFILL)->property.value = "fp8";
    world_add_worker(w, AS_DECODE);
    assert_int_equal(route_of(w, 100).prefill, 0);
    error why;
    assert_false(worker_layouts_agree(cluster_workers(w->cluster)->items[0],
                                      cluster_workers(w->cluster)->items[1], &why));
    assert_string_equal(why.message, "kv_dtype is \"fp8\" on one and \"bf16\" on the other");

    const fake_worker *matching = world_add_worker(w, AS_PREFILL);
    for (int i = 0; i < 3; i++)
        assert_int_equal(route_of(w, 100).prefill, matching->id);
    world_finish(w);
}

/* In a cluster of its own, so that nothing can be relative to a peer. */
static digest root_on(char *weights, char *cache_plan, char *numeric_class)
{
    world *w = world_create(SPLIT_AUTO, 1);
    fake_worker *decode = world_add_worker(w, AS_DECODE);
    decode->status.weights = weights;
    decode->status.cache_plan = cache_plan;
    decode->status.numeric_class = numeric_class;
    assert_int_equal(route_of(w, 100).decode, decode->id);
    digest root = decode->key_root;
    world_finish(w);
    return root;
}

static void keys_are_equal_only_if_weights_cache_plan_and_class_are(void **state)
{
    (void)state;
    digest root = root_on("w", "p", "c"), same = root_on("w", "p", "c");
    assert_true(digest_equal(&root, &same));
    const digest others[] = {root_on("x", "p", "c"), root_on("w", "x", "c"), root_on("w", "p", "x"),
                             root_on("wp", "", "c")};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        assert_false(digest_equal(&root, &others[i]));
}

static void pages_from_another_numeric_class_are_keyed_apart(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_AUTO, 1);
    fake_worker *prefill = world_add_worker(w, AS_PREFILL), *decode = world_add_worker(w, AS_DECODE);
    prefill->status.numeric_class = "gpu";
    assert_int_equal(route_of(w, 2000).prefill, prefill->id);
    assert_int_equal(decode->local_limit, 0);
    assert_true(digest_equal(&decode->key_root, &prefill->key_root));

    const fake_worker *kin = world_add_worker(w, AS_PREFILL);
    assert_int_equal(route_of(w, 2000).prefill, kin->id);
    assert_true(digest_equal(&decode->key_root, &kin->key_root));
    assert_false(digest_equal(&kin->key_root, &prefill->key_root));
    world_finish(w);
}

static void idle_workers_take_turns_and_a_busy_one_is_passed_over(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_NEVER, 1);
    for (int i = 0; i < 3; i++)
        world_add_worker(w, AS_DECODE);
    for (int i = 0; i < 6; i++)
        assert_int_equal(route_of(w, 10).decode, 1 + i % 3);
    world_ask(w, 10, 1000);
    for (int i = 0; i < 6; i++)
        assert_int_equal(route_of(w, 10).decode, 2 + i % 2);
    world_finish(w);
}

static void a_request_goes_where_it_fits_and_without_a_limit_fills_that_context(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_NEVER, 1);
    world_add_worker(w, AS_DECODE)->status.max_context = 100;
    const fake_worker *large = world_add_worker(w, AS_DECODE);
    for (int i = 0; i < 2; i++)
        assert_int_equal(route_of(w, 96).decode, large->id);
    const fake_client *client = world_ask(w, 60, 0);
    world_run(w, 1000);
    assert_true(client->finished);
    assert_int_equal(client->n_tokens, 40);
    world_finish(w);
}

static void an_idle_cluster_is_ticked_once_a_second(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_AUTO, 1);
    world_add_worker(w, AS_DECODE);
    route_of(w, 10);
    w->n_ticks = 0;
    world_run(w, 20000);
    assert_in_range(w->n_ticks, 19, 21);
    world_finish(w);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_worker_is_ready_only_while_connected_and_not_draining),
        cmocka_unit_test(a_worker_of_another_protocol_or_model_is_refused_by_that_name),
        cmocka_unit_test(a_status_that_cannot_be_copied_is_ignored),
        cmocka_unit_test(a_worker_that_could_not_be_dialled_is_tried_again),
        cmocka_unit_test(the_split_mode_and_the_prompt_decide_who_prefills),
        cmocka_unit_test(workers_whose_layouts_differ_are_never_paired),
        cmocka_unit_test(keys_are_equal_only_if_weights_cache_plan_and_class_are),
        cmocka_unit_test(pages_from_another_numeric_class_are_keyed_apart),
        cmocka_unit_test(idle_workers_take_turns_and_a_busy_one_is_passed_over),
        cmocka_unit_test(a_request_goes_where_it_fits_and_without_a_limit_fills_that_context),
        cmocka_unit_test(an_idle_cluster_is_ticked_once_a_second),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
