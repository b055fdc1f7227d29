#include <poll.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "rpc/rpc.h"
#include "rpc/seal.h"
#include "tests/unit/unit.h"

enum { PATIENCE_MS = 20000 };

typedef struct {
    rpc_inbox *inbox;
    rpc_link *link;
} pair;

static const cluster_key NO_KEY;

static rpc_link *dial(const rpc_inbox *inbox, const cluster_key *key)
{
    error err;
    char address[NET_TEXT_SIZE];
    rpc_link *link = rpc_link_open(net_format(rpc_inbox_address(inbox), address), key, &err);
    assert_ok(link, err);
    return link;
}

static int open_pair_with(void **state, cluster_key key)
{
    error err;
    pair *p = *state = xcalloc(1, sizeof *p);
    assert_ok(p->inbox = rpc_inbox_open("localhost", 0, &key, &err), err);
    p->link = dial(p->inbox, &key);
    return 0;
}

static int open_pair(void **state)
{
    return open_pair_with(state, NO_KEY);
}

static int open_pair_with_token(void **state)
{
    return open_pair_with(state, cluster_key_from("ours", 4));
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
    assert_true(rpc_link_send_packed(p->link, &wire__cancel__descriptor, "\xff\xff\xff", 3));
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
    int port = net_port(rpc_inbox_address(((pair *)*state)->inbox));
    error err;
    assert_null(rpc_inbox_open("127.0.0.1", port, &NO_KEY, &err));
    assert_contains(err.message, "127.0.0.1 port");
    assert_contains(err.message, "in use");
    assert_null(rpc_link_open("no-port", &NO_KEY, &err));
    assert_contains(err.message, "no-port");
    assert_null(rpc_link_open("localhost:1", &NO_KEY, &err));
    assert_contains(err.message, "numeric");
}

static void assert_dropped(pair *p, cluster_key key)
{
    pair stranger = {p->inbox, dial(p->inbox, &key)};
    assert_int_equal(poll(&(struct pollfd){rpc_link_fd(stranger.link), POLLIN, 0}, 1, PATIENCE_MS), 1);
    send_cancel(&stranger, 666);
    assert_int_equal(poll(&(struct pollfd){rpc_inbox_fd(p->inbox), POLLIN, 0}, 1, PATIENCE_MS), 1);
    assert_null(rpc_inbox_take(p->inbox, &wire__cancel__descriptor));
    rpc_link_close(stranger.link);
    send_cancel(p, 7);
    expect_cancel(p, 7);
}

static void a_sender_with_another_token_is_not_heard(void **state)
{
    assert_dropped(*state, cluster_key_from("other", 5));
}

static void a_sender_without_the_token_is_not_heard(void **state)
{
    assert_dropped(*state, NO_KEY);
}

static void a_seal_covers_every_bit_the_length_and_the_type(void **state)
{
    (void)state;
    cluster_key key = cluster_key_from("ours", 4);
    hmac *mac = seal_create(&key);
    uint8_t message[80] = {0};
    seal_write(mac, "ToRouter", message, sizeof message);
    for (size_t bit = 0; bit < 8 * sizeof message; bit++) {
        message[bit / 8] ^= 1 << bit % 8;
        assert_int_not_equal(seal_check(mac, "ToRouter", message, sizeof message), SEAL_GOOD);
        message[bit / 8] ^= 1 << bit % 8;
        assert_int_not_equal(seal_check(mac, "ToRouter", message, bit / 8), SEAL_GOOD);
    }
    assert_int_equal(seal_check(mac, "ToWorker", message, sizeof message), SEAL_WRONG);
    assert_int_equal(seal_check(mac, "ToRouter", message, sizeof message), SEAL_GOOD);
    hmac_free(mac);
}

#define with_pair(test) cmocka_unit_test_setup_teardown(test, open_pair, close_pair)
#define with_token(test) cmocka_unit_test_setup_teardown(test, open_pair_with_token, close_pair)

int main(void)
{
    const struct CMUnitTest tests[] = {
        with_pair(a_burst_arrives_whole_and_in_order),
        with_token(a_burst_arrives_whole_and_in_order),
        with_token(a_message_of_several_megabytes_arrives),
        with_pair(bytes_that_do_not_parse_are_skipped),
        with_token(bytes_that_do_not_parse_are_skipped),
        with_pair(a_closed_peer_is_reported_once),
        with_pair(a_busy_port_and_a_bad_address_are_named),
        with_pair(a_sender_with_another_token_is_not_heard),
        with_token(a_sender_with_another_token_is_not_heard),
        with_token(a_sender_without_the_token_is_not_heard),
        cmocka_unit_test(a_seal_covers_every_bit_the_length_and_the_type),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
