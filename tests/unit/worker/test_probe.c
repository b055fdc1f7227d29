#include <poll.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/net.h"
#include "tests/unit/unit.h"
#include "worker/probe.h"

static vitals loading;

static int open_probe(void **state)
{
    error err;
    assert_ok(*state = probe_open("127.0.0.1", 0, &loading, NULL, &err), err);
    return 0;
}

static int close_probe(void **state)
{
    probe_close(*state);
    return 0;
}

static void say(int fd, const char *text)
{
    assert_int_equal(send(fd, text, strlen(text), MSG_NOSIGNAL), strlen(text));
}

static int call(const probe *p, const char *text)
{
    net_address address;
    assert_true(net_parse("127.0.0.1", probe_port(p), &address));
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(
        setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){30, 0}, sizeof(struct timeval)), 0);
    assert_int_equal(connect(fd, &address.any, sizeof address.v4), 0);
    say(fd, text);
    return fd;
}

/* All that comes until the other end closes. It lasts until the next call. */
static const char *hear(int fd)
{
    static char reply[1024];
    ssize_t length = recv(fd, reply, sizeof reply - 1, MSG_WAITALL);
    assert_true(length >= 0);
    reply[length] = '\0';
    close(fd);
    return reply;
}

static void each_request_gets_the_status_that_fits(void **state)
{
    const char *cases[][2] = {
        {"GET /health HTTP/1.1\r\nHost: a\r\n\r\n", "HTTP/1.1 200"},
        {"GET /health?x=1 HTTP/1.0\n\n", "\r\n\r\nloading\n"},
        {"GET /ready HTTP/1.1\r\n\r\n", "HTTP/1.1 503"},
        {"GET /healthy HTTP/1.1\r\n\r\n", "HTTP/1.1 404"},
        {"GET \n\n", "HTTP/1.1 400"},
        {"POST /health HTTP/1.1\r\n\r\n", "HTTP/1.1 405"},
        {"\xff\xfe\n\n", "HTTP/1.1 400"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const char *reply = hear(call(*state, cases[i][0]));
        assert_contains(reply, cases[i][1]);
    }
    assert_string_equal(strstr(hear(call(*state, "HEAD /health HTTP/1.1\r\n\r\n")), "\r\n\r\n"), "\r\n\r\n");
}

static void a_request_may_come_in_pieces_but_not_without_end(void **state)
{
    int fd = call(*state, "GET /hea");
    char *endless = xformat("GET /%0*d", PROBE_MAX_REQUEST_BYTES, 0);
    const char *reply = hear(call(*state, endless));
    assert_contains(reply, "HTTP/1.1 400");
    free(endless);
    say(fd, "lth HTTP/1.1\r\n\r\n");
    reply = hear(fd);
    assert_contains(reply, "HTTP/1.1 200");
}

static void silent_clients_keep_nobody_out_and_are_closed(void **state)
{
    int silent[3 * PROBE_MAX_CLIENTS];
    for (size_t i = 0; i < COUNT_OF(silent); i++)
        silent[i] = call(*state, "");
    const char *reply = hear(call(*state, "GET /health HTTP/1.1\r\n\r\n"));
    assert_contains(reply, "HTTP/1.1 200");
    for (size_t i = 0; i < COUNT_OF(silent); i++)
        assert_string_equal(hear(silent[i]), "");
}

static void a_client_that_keeps_sending_a_little_is_closed_too(void **state)
{
    int fd = call(*state, "GET /health HTTP/1.1\r\nSlow: ");
    for (int n_sent = 0; !poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 100); n_sent++) {
        assert_true(n_sent < 600);
        send(fd, "x", 1, MSG_NOSIGNAL);
    }
    close(fd);
}

static void a_busy_port_is_named(void **state)
{
    error err;
    assert_null(probe_open("127.0.0.1", probe_port(*state), &loading, NULL, &err));
    assert_contains(err.message, "--probe-port: cannot listen");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_request_gets_the_status_that_fits),
        cmocka_unit_test(a_request_may_come_in_pieces_but_not_without_end),
        cmocka_unit_test(silent_clients_keep_nobody_out_and_are_closed),
        cmocka_unit_test(a_client_that_keeps_sending_a_little_is_closed_too),
        cmocka_unit_test(a_busy_port_is_named),
    };
    return cmocka_run_group_tests(tests, open_probe, close_probe);
}
