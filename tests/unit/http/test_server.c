#include <arpa/inet.h>
#include <errno.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/macros.h"
#include "router/http/server.h"
#include "tests/unit/unit.h"

enum { PATIENCE_MS = 60000, MAX_BODY_BYTES = 1 << 20 };

static const char REQUEST[] = "POST /path?query HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi";
static const http_settings SETTINGS = {.host = "127.0.0.1",
                                       .max_connections = 8,
                                       .max_body_bytes = MAX_BODY_BYTES,
                                       .max_buffered_bytes = MAX_BODY_BYTES,
                                       .max_unread_bytes = SIZE_MAX,
                                       .idle_ms = PATIENCE_MS,
                                       .patience_ms = PATIENCE_MS};
static char filler[1 << 16];

/* A server whose handler only keeps the exchange, and one client, both on this thread. */
typedef struct {
    struct event_base *base;
    http_server *server;
    http_exchange *exchange;
    int client, n_left;
    buf received;
    bool closed;
    int n_heads, n_parts;
    int64_t deadline_ms;
} rig;

static void on_leave(void *context)
{
    rig *r = context;
    r->exchange = NULL;
    r->n_left++;
}

static buf text_of(const char *text)
{
    return (buf){(char *)text, strlen(text), 0};
}

static void refuse(void *context, http_exchange *x, int status, const char *code, const char *message)
{
    (void)context, (void)code;
    buf body = text_of(message);
    http_reply(x, status, &body);
}

static void look(void *context, http_exchange *x)
{
    ((rig *)context)->n_heads++;
    if (strcmp(http_path(x), "/early") == 0)
        refuse(context, x, 401, "", "answered early");
    else
        http_read_body(x, 0);
}

static void keep(void *context, http_exchange *x)
{
    rig *r = context;
    assert_null(r->exchange);
    r->exchange = x;
    http_on_leave(x, on_leave, r);
}

/* Goes on with a new client, and returns the old one. */
static int dial(rig *r)
{
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons(http_server_port(r->server)),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int old = r->client;
    r->client = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(r->client, (struct sockaddr *)&address, sizeof address), 0);
    buf_truncate(&r->received, 0);
    r->closed = false;
    return old;
}

static void serve(rig *r, const http_settings *settings)
{
    error err;
    http_server_close(r->server);
    assert_ok(r->server = http_server_open(r->base, settings, &(http_handlers){look, keep, refuse, r}, &err),
              err);
    int old = dial(r);
    if (old >= 0)
        close(old);
}

static int set_up(void **state)
{
    rig *r = *state = xmalloc(sizeof *r);
    *r = (rig){.base = event_base_new(), .client = -1, .deadline_ms = clock_ms() + PATIENCE_MS};
    serve(r, &SETTINGS);
    return 0;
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

enum { N_PARTS = 512 };

static void write_parts(void *context)
{
    rig *r = context;
    for (; r->n_parts < N_PARTS && !http_is_behind(r->exchange); r->n_parts++)
        http_stream_write(r->exchange, &(buf){filler, sizeof filler, 0});
    assert_true(http_server_load(r->server).unread_bytes < HTTP_AMPLE_OUTPUT_BYTES + 2 * sizeof filler);
    if (r->n_parts < N_PARTS)
        http_await_reader(r->exchange, write_parts);
}

static void a_handler_that_waits_for_its_reader_sends_any_amount_with_little_output(void **state)
{
    rig *r = *state;
    say(r, REQUEST);
    await_request(r);
    write_parts(r);
    for (int i = 0; i < N_PARTS; i++)
        turn(r);
    assert_true(r->n_parts < N_PARTS);
    for (size_t n_read = 0; n_read < N_PARTS * sizeof filler; turn(r)) {
        static char piece[sizeof filler];
        ssize_t length = recv(r->client, piece, sizeof piece, MSG_DONTWAIT);
        n_read += MAX(length, 0);
        assert_int_equal(r->n_left, 0);
    }
    hang_up(r);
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

/* Waits for a reply that ends the connection. */
static void await_refusal(rig *r, const char *status, const char *words)
{
    await_text(r, NULL);
    assert_contains(buf_text(&r->received), status);
    assert_contains(buf_text(&r->received), "Connection: close");
    assert_contains(buf_text(&r->received), words);
    assert_null(r->exchange);
}

static void an_unread_body_is_not_taken_for_the_next_request(void **state)
{
    rig *r = *state;
    say(r, "POST /early HTTP/1.1\r\nContent-Length: 18\r\n\r\nGET / HTTP/1.1\r\n\r\n");
    await_refusal(r, "401", "answered early");
    assert_int_equal(r->n_heads, 1);
}

static void only_a_wanted_body_is_asked_for(void **state)
{
    rig *r = *state;
    say(r, "POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n");
    await_text(r, "HTTP/1.1 100 Continue\r\n\r\n");
    say(r, "hi");
    await_request(r);
    hang_up(r);
    close(dial(r));
    say(r, "POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1048577\r\n\r\n");
    await_refusal(r, "413", "limit of 1 MiB");
    assert_null(strstr(buf_text(&r->received), "100 Continue"));
}

static void a_client_that_closes_its_side_still_gets_a_ready_reply(void **state)
{
    rig *r = *state;
    say(r, "GET /early HTTP/1.1\r\n\r\n");
    shutdown(r->client, SHUT_WR);
    await_text(r, "answered early");
    await_text(r, NULL);
}

static void slow_senders_are_told_and_silent_ones_closed(void **state)
{
    rig *r = *state;
    http_settings hasty = SETTINGS;
    hasty.patience_ms = 1;
    serve(r, &hasty);
    say(r, "POST / HTTP/1.1\r\nContent-");
    await_refusal(r, "408", "the headers took longer");
    close(dial(r));
    say(r, "POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf");
    await_refusal(r, "408", "16 KiB a second");
    hasty.idle_ms = 1;
    serve(r, &hasty);
    await_text(r, NULL);
    assert_int_equal(r->received.length, 0);
}

static void a_stalled_reader_is_dropped_below_the_byte_limit(void **state)
{
    rig *r = *state;
    http_settings hasty = SETTINGS;
    hasty.idle_ms = 100;
    serve(r, &hasty);
    int small = 4096;
    setsockopt(r->client, SOL_SOCKET, SO_RCVBUF, &small, sizeof small);
    say(r, REQUEST);
    await_request(r);
    for (size_t n_bytes = 0; n_bytes < (7 << 20); n_bytes += sizeof filler)
        http_stream_write(r->exchange, &(buf){filler, sizeof filler, 0});
    while (r->exchange)
        turn(r);
    assert_int_equal(r->n_left, 1);
}

/* A new client's stream, with so many bytes written to it. The rig forgets the exchange. */
static http_exchange *start_stream(rig *r, size_t n_bytes)
{
    say(r, REQUEST);
    http_exchange *x = await_request(r);
    r->exchange = NULL;
    for (; n_bytes; n_bytes -= sizeof filler)
        http_stream_write(x, &(buf){filler, sizeof filler, 0});
    return x;
}

static void turn_often(rig *r)
{
    for (int i = 0; i < 32; i++)
        turn(r);
}

static void the_kernel_holds_little_for_a_client_that_does_not_read(void **state)
{
    rig *r = *state;
    start_stream(r, 4 << 20);
    turn_often(r);
    int n_received;
    assert_int_equal(ioctl(r->client, FIONREAD, &n_received), 0);
    assert_true(http_server_load(r->server).unread_bytes + n_received > (4 << 20) - (128 << 10));
    hang_up(r);
    assert_int_equal(http_server_load(r->server).unread_bytes, 0);
}

static void assert_reset(int client)
{
    while (recv(client, filler, sizeof filler, 0) > 0)
        errno = 0;
    assert_int_equal(errno, ECONNRESET);
    close(client);
}

static void an_aborted_stream_does_not_end_as_a_whole_one_does(void **state)
{
    rig *r = *state;
    http_exchange *x = start_stream(r, 0);
    buf part = text_of("{");
    http_stream_json(x, &part);
    await_text(r, "{");
    assert_contains(buf_text(&r->received), "application/json");
    http_stream_abort(x);
    turn_often(r);
    assert_int_equal(r->n_left, 0);
    assert_reset(dial(r));
}

static void what_a_handler_holds_counts_with_the_bodies_until_the_reply(void **state)
{
    rig *r = *state;
    http_exchange *x = start_stream(r, 0);
    assert_false(http_hold(x, MAX_BODY_BYTES));
    assert_true(http_hold(x, 1000));
    assert_int_equal(http_server_load(r->server).body_bytes, 1000 + strlen("hi"));
    http_reply(x, 200, &(buf){0});
    assert_int_equal(http_server_load(r->server).body_bytes, 0);
    hang_up(r);
}

static void past_the_shared_limit_those_longest_behind_are_dropped(void **state)
{
    rig *r = *state;
    http_settings narrow = SETTINGS;
    narrow.max_unread_bytes = 3 << 20;
    serve(r, &narrow);
    int clients[4];
    for (size_t i = 0; i < COUNT_OF(clients); i++) {
        start_stream(r, 2 << 20);
        turn_often(r);
        clients[i] = dial(r);
    }
    assert_int_equal(r->n_left, 2);
    assert_int_equal(http_server_load(r->server).n_dropped, 2);
    for (size_t i = 0; i < 2; i++) {
        assert_reset(clients[i]);
        close(clients[i + 2]);
    }
    hang_up(r);
}

static void a_reply_larger_than_the_shared_limit_harms_nobody_who_reads(void **state)
{
    rig *r = *state;
    http_settings narrow = SETTINGS;
    narrow.max_unread_bytes = 1 << 20;
    serve(r, &narrow);
    http_exchange *small = start_stream(r, 0);
    int other = dial(r);
    http_exchange *large = start_stream(r, 0);
    buf event = text_of("event");
    http_stream_write(small, &event);
    for (int i = 0; i < 64; i++)
        http_stream_write(large, &(buf){filler, sizeof filler, 0});
    turn_often(r);
    assert_int_equal(r->n_left, 0);
    close(other);
    hang_up(r);
}

static void input_sent_ahead_counts_as_unread(void **state)
{
    rig *r = *state;
    start_stream(r, 0);
    say(r, REQUEST);
    while (http_server_load(r->server).unread_bytes != strlen(REQUEST))
        turn(r);
    hang_up(r);
}

static void a_body_takes_few_turns_of_the_loop(void **state)
{
    rig *r = *state;
    say(r, "POST / HTTP/1.1\r\nContent-Length: 32768\r\n\r\n");
    while (!r->n_heads)
        turn(r);
    assert_int_equal(send(r->client, filler, 32768, 0), 32768);
    for (int n_unacknowledged = 1; n_unacknowledged;)
        assert_int_equal(ioctl(r->client, TIOCOUTQ, &n_unacknowledged), 0);
    event_base_loop(r->base, EVLOOP_ONCE);
    assert_non_null(r->exchange);
    hang_up(r);
}

static void send_body(rig *r, size_t length)
{
    char head[96];
    snprintf(head, sizeof head, "POST / HTTP/1.1\r\nContent-Length: %zu\r\n\r\n", length);
    say(r, head);
    for (ssize_t sent; length; length -= MAX(sent, 0), turn(r))
        sent = send(r->client, filler, MIN(length, sizeof filler), MSG_DONTWAIT);
}

static void large_bodies_share_a_budget_that_spares_small_ones(void **state)
{
    rig *r = *state;
    send_body(r, MAX_BODY_BYTES);
    http_exchange *first = await_request(r);
    r->exchange = NULL;
    int holder = dial(r);
    send_body(r, HTTP_SMALL_BODY_BYTES + 1);
    await_refusal(r, "503", "limit of 1 MiB");
    close(dial(r));
    send_body(r, HTTP_SMALL_BODY_BYTES);
    http_reply(await_request(r), 200, &(buf){0});
    r->exchange = NULL;
    http_reply(first, 200, &(buf){0});
    send_body(r, MAX_BODY_BYTES);
    await_request(r);
    hang_up(r);
    close(holder);
}

static void connections_past_the_limit_are_refused_and_idle_ones_make_way(void **state)
{
    rig *r = *state;
    http_settings narrow = SETTINGS;
    narrow.max_connections = 1;
    serve(r, &narrow);
    say(r, REQUEST);
    http_exchange *held = await_request(r);
    r->exchange = NULL;
    int earlier[HTTP_SPARE_CONNECTIONS + 1];
    for (size_t i = 0; i < COUNT_OF(earlier); i++)
        earlier[i] = dial(r);
    say(r, "GET /early HTTP/1.1\r\n\r\n");
    await_text(r, "answered early");
    say(r, REQUEST);
    await_refusal(r, "503", "limit of 1 connections");
    assert_int_equal(recv(earlier[1], filler, 1, 0), 0);
    assert_int_equal(r->n_left, 0);
    http_reply(held, 200, &(buf){0});
    hang_up(r);
    for (size_t i = 0; i < COUNT_OF(earlier); i++)
        close(earlier[i]);
}

static void a_busy_port_is_named(void **state)
{
    rig *r = *state;
    error err;
    http_settings settings = {.host = "127.0.0.1", .port = http_server_port(r->server)};
    assert_null(http_server_open(r->base, &settings, &(http_handlers){0}, &err));
    assert_contains(err.message, "cannot listen on 127.0.0.1 port ");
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
        TEST(a_handler_that_waits_for_its_reader_sends_any_amount_with_little_output),
        TEST(an_aborted_stream_does_not_end_as_a_whole_one_does),
        TEST(what_a_handler_holds_counts_with_the_bodies_until_the_reply),
        TEST(a_client_that_keeps_sending_during_a_reply_is_dropped),
        TEST(a_stream_to_an_old_client_ends_by_closing),
        TEST(an_unread_body_is_not_taken_for_the_next_request),
        TEST(only_a_wanted_body_is_asked_for),
        TEST(a_client_that_closes_its_side_still_gets_a_ready_reply),
        TEST(slow_senders_are_told_and_silent_ones_closed),
        TEST(a_stalled_reader_is_dropped_below_the_byte_limit),
        TEST(the_kernel_holds_little_for_a_client_that_does_not_read),
        TEST(past_the_shared_limit_those_longest_behind_are_dropped),
        TEST(a_reply_larger_than_the_shared_limit_harms_nobody_who_reads),
        TEST(input_sent_ahead_counts_as_unread),
        TEST(a_body_takes_few_turns_of_the_loop),
        TEST(large_bodies_share_a_budget_that_spares_small_ones),
        TEST(connections_past_the_limit_are_refused_and_idle_ones_make_way),
        TEST(a_busy_port_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
