#include <arpa/inet.h>
#include <errno.h>
#include <signal.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "router/http/server.h"
#include "tests/unit/unit.h"

enum { PATIENCE_MS = 60000 };

static const char REQUEST[] = "POST /path?query HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi";
static char filler[1 << 16];

/* A server whose handler only keeps the exchange, and one client, both on this thread. */
typedef struct {
    struct event_base *base;
    http_server *server;
    http_exchange *exchange;
    int client, n_left;
    buf received;
    bool closed;
    int64_t deadline_ms;
} rig;

static void on_leave(void *context)
{
    rig *r = context;
    r->exchange = NULL;
    r->n_left++;
}

static void keep(void *context, http_exchange *x)
{
    rig *r = context;
    assert_null(r->exchange);
    r->exchange = x;
    http_on_leave(x, on_leave, r);
}

static int set_up(void **state)
{
    rig *r = *state = xcalloc(1, sizeof *r);
    error err;
    r->base = event_base_new();
    r->deadline_ms = clock_ms() + PATIENCE_MS;
    assert_ok(r->server = http_server_open(r->base, "127.0.0.1", 0, keep, r, &err), err);
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons(http_server_port(r->server)),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    r->client = socket(AF_INET, SOCK_STREAM, 0);
    return connect(r->client, (struct sockaddr *)&address, sizeof address);
}

static int tear_down(void **state)
{
    rig *r = *state;
    assert_true(http_server_is_idle(r->server));
    http_server_close(r->server);
    event_base_free(r->base);
    close(r->client);
    buf_free(&r->received);
    free(r);
    return 0;
}

static void turn(rig *r)
{
    assert_true(clock_ms() < r->deadline_ms);
    event_base_loop(r->base, EVLOOP_NONBLOCK);
}

static void say(rig *r, const char *text)
{
    assert_int_equal(send(r->client, text, strlen(text), 0), strlen(text));
}

static http_exchange *await_request(rig *r)
{
    while (!r->exchange)
        turn(r);
    return r->exchange;
}

/* Reads until `text` has arrived or, if it is NULL, until the server closes. */
static void await_text(rig *r, const char *text)
{
    while (text ? !strstr(buf_text(&r->received), text) : !r->closed) {
        assert_false(r->closed);
        turn(r);
        char piece[4096];
        ssize_t length = recv(r->client, piece, sizeof piece, MSG_DONTWAIT);
        r->closed = length == 0 || (length < 0 && errno != EAGAIN);
        buf_append(&r->received, piece, length > 0 ? length : 0);
    }
}

static buf text_of(const char *text)
{
    return (buf){(char *)text, strlen(text), 0};
}

static void hang_up(rig *r)
{
    shutdown(r->client, SHUT_RDWR);
    while (!http_server_is_idle(r->server))
        turn(r);
}

static void a_request_sent_during_a_reply_waits_its_turn(void **state)
{
    rig *r = *state;
    say(r, REQUEST);
    http_exchange *x = await_request(r);
    assert_string_equal(http_path(x), "/path");
    say(r, REQUEST);
    turn(r);
    buf first = text_of("first"), second = text_of("second");
    http_stream_write(x, &first);
    http_stream_end(x);
    r->exchange = NULL;
    http_reply(await_request(r), 200, &second);
    await_text(r, "second");
    assert_contains(buf_text(&r->received), "first\r\n0\r\n\r\nHTTP/1.1 200 OK");
    hang_up(r);
    assert_int_equal(r->n_left, 0);
}

static void a_client_that_leaves_before_the_reply_is_noticed(void **state)
{
    rig *r = *state;
    say(r, REQUEST);
    await_request(r);
    hang_up(r);
    assert_int_equal(r->n_left, 1);
}

static void a_client_that_leaves_a_quiet_stream_is_noticed(void **state)
{
    rig *r = *state;
    say(r, REQUEST);
    buf event = text_of("event");
    http_stream_write(await_request(r), &event);
    await_text(r, "event");
    hang_up(r);
    assert_int_equal(r->n_left, 1);
}

static void a_client_that_does_not_read_is_dropped(void **state)
{
    rig *r = *state;
    say(r, REQUEST);
    size_t n_bytes = 0;
    for (await_request(r); r->exchange; n_bytes += sizeof filler) {
        assert_true(n_bytes < 8 * (size_t)HTTP_MAX_UNSENT_BYTES);
        http_stream_write(r->exchange, &(buf){filler, sizeof filler, 0});
        turn(r);
    }
    assert_true(n_bytes > HTTP_MAX_UNSENT_BYTES);
}

static void a_client_that_keeps_sending_during_a_reply_is_dropped(void **state)
{
    rig *r = *state;
    say(r, REQUEST);
    await_request(r);
    for (int i = 0; r->exchange; i++) {
        assert_true(i < 4096);
        send(r->client, filler, sizeof filler, MSG_DONTWAIT);
        turn(r);
    }
    assert_int_equal(r->n_left, 1);
}

static void a_stream_to_an_old_client_ends_by_closing(void **state)
{
    rig *r = *state;
    say(r, "GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n");
    buf event = text_of("event");
    http_stream_write(await_request(r), &event);
    http_stream_end(r->exchange);
    await_text(r, NULL);
    assert_contains(buf_text(&r->received), "\r\n\r\nevent");
    assert_null(strstr(buf_text(&r->received), "Content-Length"));
}

static void a_busy_port_is_named(void **state)
{
    rig *r = *state;
    error err;
    assert_null(http_server_open(r->base, "127.0.0.1", http_server_port(r->server), keep, r, &err));
    assert_contains(err.message, "cannot listen on 127.0.0.1:");
    assert_contains(err.message, strerror(EADDRINUSE));
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    signal(SIGPIPE, SIG_IGN);
    const struct CMUnitTest tests[] = {
        TEST(a_request_sent_during_a_reply_waits_its_turn),
        TEST(a_client_that_leaves_before_the_reply_is_noticed),
        TEST(a_client_that_leaves_a_quiet_stream_is_noticed),
        TEST(a_client_that_does_not_read_is_dropped),
        TEST(a_client_that_keeps_sending_during_a_reply_is_dropped),
        TEST(a_stream_to_an_old_client_ends_by_closing),
        TEST(a_busy_port_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
