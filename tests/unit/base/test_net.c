#include <unistd.h>

#include "base/macros.h"
#include "base/net.h"
#include "base/random.h"
#include "tests/unit/unit.h"

static error err;
static char host[NET_HOST_SIZE], text[NET_TEXT_SIZE];
static int port;

static net_address numeric(const char *address)
{
    net_address a;
    assert_true(net_parse(address, 1, &a));
    return a;
}

static void any_address_is_read_back_as_it_was_written(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (int round = 0; round < 1000; round++) {
        net_address a = numeric(round % 2 ? "::" : "0.0.0.0"), back;
        for (int i = 0; round % 2 && i < 16; i++)
            a.v6.sin6_addr.s6_addr[i] = random_below(&seed, 2) ? (uint8_t)random_next(&seed) : 0;
        if (round % 2 == 0)
            a.v4.sin_addr.s_addr = (uint32_t)random_next(&seed);
        net_set_port(&a, 1 + (int)random_below(&seed, 65535));
        assert_ok(net_split(net_format(&a, text), host, &port, &err), err);
        assert_true(net_parse(host, port, &back));
        assert_memory_equal(&a, &back, sizeof a);
    }
}

static void what_is_not_host_and_port_is_refused(void **state)
{
    (void)state;
    const char *bad[] = {"",      "host",  "host:",    ":1",   "host:0", "host:65536", "host:-1",  "host:1x",
                         "::1:8", "[::1]", "[name]:1", "[]:1", "[:1",    "a b:1",      "tcp://a:1"};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        assert_false(net_split(bad[i], host, &port, &err));
        assert_contains(err.message, "HOST:PORT");
    }
    char *too_long = xformat("%0*d:1", NET_HOST_SIZE, 0);
    assert_false(net_split(too_long, host, &port, &err));
    free(too_long);
    assert_ok(net_split("baton-routers.default.svc.:8100", host, &port, &err), err);
    assert_string_equal(host, "baton-routers.default.svc.");
}

static void loopback_and_wildcards_are_told_from_other_addresses(void **state)
{
    (void)state;
    const char *hosts[] = {"127.0.0.1", "127.9.9.9", "::1", "0.0.0.0", "::", "128.0.0.1", "2001:db8::1"};
    for (size_t i = 0; i < COUNT_OF(hosts); i++) {
        net_address a = numeric(hosts[i]);
        assert_int_equal(net_is_loopback(&a), i < 3);
        assert_int_equal(net_is_wildcard(&a), i == 3 || i == 4);
    }
}

static void a_reserved_port_can_be_listened_on_but_not_twice(void **state)
{
    (void)state;
    net_address reserved, again;
    int holder = net_bind("localhost", 0, &reserved, &err);
    assert_ok(holder >= 0, err);
    assert_string_equal(net_format_host(&reserved, text), "127.0.0.1");
    int server = net_bind("127.0.0.1", net_port(&reserved), &again, &err);
    assert_ok(server >= 0, err);
    assert_int_equal(listen(server, 1), 0);
    assert_int_equal(net_bind("127.0.0.1", net_port(&reserved), &again, &err), -1);
    assert_contains(err.message, "in use");
    close(server);
    close(holder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_address_is_read_back_as_it_was_written),
        cmocka_unit_test(what_is_not_host_and_port_is_refused),
        cmocka_unit_test(loopback_and_wildcards_are_told_from_other_addresses),
        cmocka_unit_test(a_reserved_port_can_be_listened_on_but_not_twice),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
