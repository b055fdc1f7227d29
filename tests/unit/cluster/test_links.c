/* What a router puts into a worker's link. */
#include "base/macros.h"
#include "tests/unit/cluster/world.h"
#include "tests/unit/unit.h"

enum { GRAMMAR_BYTES = 2 << 20, N_REQUESTS = 24 };

static uint8_t grammar[GRAMMAR_BYTES];

static const fake_client *ask_under_grammar(world *w, size_t which)
{
    static digest digests[N_REQUESTS];
    static Wire__Constraint constraints[N_REQUESTS];
    digests[which].bytes[0] = (uint8_t)(1 + which);
    wire__constraint__init(&constraints[which]);
    constraints[which].grammar = (ProtobufCBinaryData){sizeof grammar, grammar};
    constraints[which].grammar_digest = (ProtobufCBinaryData){sizeof(digest), digests[which].bytes};
    fake_client *client = world_add_client(w, 0, 0, 10);
    client->constraint = &constraints[which];
    client_ask(client, 5);
    return client;
}

static void a_worker_is_sent_a_grammar_once_for_many_choices(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_NEVER, 1);
    const fake_worker *fakes[] = {world_add_worker(w, AS_DECODE), world_add_worker(w, AS_DECODE)};
    world_run(w, 100);
    for (int i = 0; i < 256; i++)
        ask_under_grammar(w, 0);
    world_run(w, 1000);
    for (size_t i = 0; i < COUNT_OF(fakes); i++)
        assert_int_equal(fakes[i]->grammar_bytes, GRAMMAR_BYTES);
    world_finish(w);
}

static void large_requests_wait_for_a_backlog_without_failing_and_small_ones_pass(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_NEVER, 1);
    fake_worker *fake = world_add_worker(w, AS_DECODE);
    world_run(w, 100);
    fake->backlogged = true;
    for (size_t i = 0; i < N_REQUESTS; i++)
        ask_under_grammar(w, i);
    const fake_client *small = world_ask(w, 10, 5);
    world_run(w, 2 * CLUSTER_WORKER_WAIT_MS);
    assert_true(small->finished);
    assert_int_equal(fake->grammar_bytes, 16 << 20);
    fake->backlogged = false;
    world_run(w, 1000);
    for (size_t i = 0; i < N_REQUESTS; i++)
        assert_true(w->clients.items[i]->finished);
    world_finish(w);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_worker_is_sent_a_grammar_once_for_many_choices),
        cmocka_unit_test(large_requests_wait_for_a_backlog_without_failing_and_small_ones_pass),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
