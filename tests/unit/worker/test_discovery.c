/* Names that change are tested between real hosts, in tests/cluster/test_hosts.py. */
#include <poll.h>
#include <time.h>

#include "base/buf.h"
#include "tests/unit/unit.h"
#include "worker/discovery.h"
#include "worker/load.h"

static error err;

static discovery *open_for(const char *routers, const char *control_host, const char *advertise_host)
{
    net_address inbox;
    assert_true(net_parse(control_host, 7, &inbox));
    return discovery_open(routers, &inbox, advertise_host, &err);
}

/* `expected` has ROUTER>OWN for each route, then the address for KV. */
static void assert_finds(discovery *d, const char *expected)
{
    assert_ok(d, err);
    assert_int_equal(poll(&(struct pollfd){discovery_fd(d), POLLIN, 0}, 1, 30000), 1);
    route_vec routes = {0};
    assert_true(discovery_take(d, &routes));
    buf found = {0};
    for (size_t i = 0; i < routes.count; i++)
        buf_format(&found, "%s>%s ", routes.items[i].router, routes.items[i].own);
    char text[NET_TEXT_SIZE];
    net_address kv = discovery_kv_address(d);
    buf_append_text(&found, net_format_host(&kv, text));
    assert_string_equal(buf_text(&found), expected);
    assert_false(discovery_take(d, &routes));
    buf_free(&found);
    vec_free(&routes);
    discovery_close(d);
}

static void a_router_named_twice_is_found_once(void **state)
{
    (void)state;
    assert_finds(open_for("127.0.0.1:1,localhost:1,[0::1]:2", "127.0.0.3", NULL),
                 "127.0.0.1:1>127.0.0.3:7 [::1]:2>127.0.0.3:7 127.0.0.3");
}

static void a_wildcard_is_advertised_as_the_address_that_routes_to_the_router(void **state)
{
    (void)state;
    assert_finds(open_for("[::1]:2,127.0.0.1:1", "0.0.0.0", NULL), "127.0.0.1:1>127.0.0.1:7 0.0.0.0");
    assert_finds(open_for("127.0.0.1:1", "::", "2001:db8::9"), "127.0.0.1:1>[2001:db8::9]:7 ::");
}

static void flags_of_the_wrong_form_are_named(void **state)
{
    (void)state;
    assert_null(open_for("127.0.0.1:1,", "127.0.0.1", NULL));
    assert_contains(err.message, "--router: expected HOST:PORT");
    assert_null(open_for("127.0.0.1:1", "127.0.0.1", "127.0.0.1:9"));
    assert_contains(err.message, "--advertise-host");
    buf many = {0};
    for (int port = 1; port <= MAX_ROUTERS + 1; port++)
        buf_format(&many, ",127.0.0.1:%d", port);
    assert_null(open_for(many.data + 1, "127.0.0.1", NULL));
    assert_contains(err.message, "more than 64 routers");
    buf_free(&many);
}

static void it_can_be_closed_at_any_moment(void **state)
{
    (void)state;
    for (int round = 0; round < 200; round++) {
        discovery *d = open_for("localhost:1", "127.0.0.1", NULL);
        assert_ok(d, err);
        nanosleep(&(struct timespec){.tv_nsec = round * 1000l}, NULL);
        discovery_close(d);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_can_be_closed_at_any_moment),
        cmocka_unit_test(a_router_named_twice_is_found_once),
        cmocka_unit_test(a_wildcard_is_advertised_as_the_address_that_routes_to_the_router),
        cmocka_unit_test(flags_of_the_wrong_form_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
