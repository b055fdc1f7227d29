#include <poll.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "rpc/rpc.h"
#include "tests/unit/unit.h"

enum { PATIENCE_MS = 20000 };

typedef struct {
    rpc_inbox *inbox;
    rpc_link *link;
} pair;

static int open_pair(void **state)
{
    error err;
    pair *p = *state = xcalloc(1, sizeof *p);
    assert_ok(p->inbox = rpc_inbox_open("localhost", 0, &err), err);
    assert_ok(p->link = rpc_link_open(rpc_inbox_address(p->inbox), &err), err);
    return 0;
}

static int close_pair(void **state)
{
    pair *p = *state;
    rpc_link_close(p->link);
    rpc_inbox_close(p->inbox);
    free(p);
    return 0;
}

static void *receive(pair *p, const ProtobufCMessageDescriptor *type)
{
    void *message;
    while (!(message = rpc_inbox_take(p->inbox, type))) {
        struct pollfd fds[] = {{.fd = rpc_inbox_fd(p->inbox), .events = POLLIN},
                               {.fd = rpc_link_fd(p->link), .events = POLLIN}};
        assert_true(poll(fds, rpc_link_has_backlog(p->link) ? 2 : 1, PATIENCE_MS) > 0);
        rpc_link_flush(p->link);
    }
    return message;
}

static void expect_cancel(pair *p, uint64_t id)
{
    Wire__Cancel *got = receive(p, &wire__cancel__descriptor);
    assert_int_equal(got->id, id);
    rpc_message_free(got);
}

static void send_cancel(pair *p, uint64_t id)
{
    Wire__Cancel cancel = WIRE__CANCEL__INIT;
    cancel.id = id;
    assert_true(rpc_link_send(p->link, &cancel.base));
}

static void a_burst_arrives_whole_and_in_order(void **state)
{
    for (uint64_t id = 1; id <= 5000; id++)
        send_cancel(*state, id);
    for (uint64_t id = 1; id <= 5000; id++)
        expect_cancel(*state, id);
}

static void a_message_of_several_megabytes_arrives(void **state)
{
    pair *p = *state;
    Wire__Prefill sent = WIRE__PREFILL__INIT;
    sent.n_prompt = 1 << 20;
    sent.prompt = xcalloc(sent.n_prompt, sizeof *sent.prompt);
    for (size_t i = 0; i < sent.n_prompt; i++)
        sent.prompt[i] = (int32_t)i;
    assert_true(rpc_link_send(p->link, &sent.base));
    Wire__Prefill *got = receive(p, &wire__prefill__descriptor);
    assert_int_equal(got->n_prompt, sent.n_prompt);
    assert_memory_equal(got->prompt, sent.prompt, sent.n_prompt * sizeof *sent.prompt);
    rpc_message_free(got);
    free(sent.prompt);
}

static void bytes_that_do_not_parse_are_skipped(void **state)
{
    pair *p = *state;
    assert_true(rpc_link_send_packed(p->link, "\xff\xff\xff", 3));
    send_cancel(p, 7);
    expect_cancel(p, 7);
}

static void a_closed_peer_is_reported_once(void **state)
{
    pair *p = *state;
    send_cancel(p, 1);
    expect_cancel(p, 1);
    assert_true(rpc_link_connected(p->link));
    assert_false(rpc_link_broke(p->link));
    rpc_inbox_close(p->inbox);
    p->inbox = NULL;
    for (int64_t deadline = clock_ms() + PATIENCE_MS; !rpc_link_broke(p->link); usleep(1000))
        assert_true(clock_ms() < deadline);
    usleep(100000); /* several refused reconnections */
    assert_false(rpc_link_broke(p->link));
    assert_false(rpc_link_connected(p->link));
}

static void a_busy_port_and_a_bad_address_are_named(void **state)
{
    const char *address = rpc_inbox_address(((pair *)*state)->inbox);
    error err;
    assert_null(rpc_inbox_open("127.0.0.1", (int)strtol(strchr(address, ':') + 1, NULL, 10), &err));
    assert_contains(err.message, address);
    assert_contains(err.message, "in use");
    assert_null(rpc_link_open("no-port", &err));
    assert_contains(err.message, "no-port");
}

#define with_pair(test) cmocka_unit_test_setup_teardown(test, open_pair, close_pair)

int main(void)
{
    const struct CMUnitTest tests[] = {
        with_pair(a_burst_arrives_whole_and_in_order),      with_pair(a_message_of_several_megabytes_arrives),
        with_pair(bytes_that_do_not_parse_are_skipped),     with_pair(a_closed_peer_is_reported_once),
        with_pair(a_busy_port_and_a_bad_address_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
