#include "base/macros.h"
#include "base/random.h"
#include "router/http/framing.h"
#include "tests/unit/unit.h"

enum { MAX_BODY_BYTES = 32 };

#define CHUNKED "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"

typedef struct {
    http_head head;
    buf body;
    frame_status status;
    size_t n_used; /* if complete */
} reading;

static reading read_in_pieces(const char *data, size_t length, size_t piece)
{
    reading r = {0};
    struct evbuffer *input = evbuffer_new();
    body_frame frame = {0};
    bool in_body = false;
    error err;
    for (; r.n_used < length && r.status == FRAME_INCOMPLETE; r.n_used += MIN(piece, length - r.n_used)) {
        evbuffer_add(input, data + r.n_used, MIN(piece, length - r.n_used));
        if (!in_body && (r.status = frame_head(input, &r.head.text)) == FRAME_COMPLETE) {
            in_body = http_head_parse(&r.head, &err);
            frame = frame_body_start(&r.head);
            r.status = FRAME_MALFORMED;
        }
        if (in_body)
            r.status = frame_body(&frame, input, MAX_BODY_BYTES, &r.body);
    }
    r.n_used -= evbuffer_get_length(input);
    evbuffer_free(input);
    return r;
}

static void reading_free(reading *r)
{
    http_head_free(&r->head);
    buf_free(&r->body);
}

static const char *const HELLOS[] = {
    "POST /a?b HTTP/1.1\r\ncontent-length: \t11 \r\n\r\nhello worldNEXT",
    "\r\nPOST http://host/a HTTP/1.0\nContent-Length:11\n\nhello worldNEXT",
    ("POST /a HTTP/1.1\r\nTransfer-Encoding: Chunked\r\n\r\n"
     "1;x=y\r\nh\r\n00A\r\nello world\r\n0\r\nA: b\r\n\r\nNEXT"),
};

static void a_request_reads_the_same_in_pieces_of_any_size(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(HELLOS); i++) {
        for (size_t piece = 1; piece <= strlen(HELLOS[i]); piece++) {
            reading r = read_in_pieces(HELLOS[i], strlen(HELLOS[i]), piece);
            assert_int_equal(r.status, FRAME_COMPLETE);
            assert_string_equal(r.head.path, "/a");
            assert_string_equal(buf_text(&r.body), "hello world");
            assert_string_equal(HELLOS[i] + r.n_used, "NEXT");
            reading_free(&r);
        }
    }
}

static void assert_status(const char *request, frame_status status)
{
    reading r = read_in_pieces(request, strlen(request), 7);
    if (r.status != status)
        fail_msg("%d for %.200s", r.status, request);
    reading_free(&r);
}

static void what_a_proxy_might_frame_otherwise_is_refused(void **state)
{
    (void)state;
    static const char *const REQUESTS[] = {
        "POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length : 1\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length: +1\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length: 18446744073709551617\r\n\r\n",
        "POST / HTTP/1.1\r\nA: b\r\n Content-Length: 1\r\n\r\n",
        "POST / HTTP/1.1\r\nA: b\rContent-Length: 1\r\n\r\n",
        "POST / HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n\r\n",
        "POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n",
        "POST /a b HTTP/1.1\r\n\r\n",
        "PRI * HTTP/2.0\r\n\r\n",
        CHUNKED "1\nh\r\n",
        CHUNKED "0x1\r\n",
        CHUNKED "-1\r\n",
        CHUNKED "10000000000000001\r\n",
        CHUNKED "1\r\nhi\r\n",
    };
    for (size_t i = 0; i < COUNT_OF(REQUESTS); i++)
        assert_status(REQUESTS[i], FRAME_MALFORMED);
}

static void sizes_are_refused_before_their_bytes_come(void **state)
{
    (void)state;
    assert_status("POST / HTTP/1.1\r\nContent-Length: 32\r\n\r\n", FRAME_INCOMPLETE);
    assert_status("POST / HTTP/1.1\r\nContent-Length: 33\r\n\r\n", FRAME_TOO_LARGE);
    assert_status(CHUNKED "1\r\nh\r\n20\r\n", FRAME_TOO_LARGE);
    char *head = xformat("GET /%0*d", HTTP_MAX_HEAD_BYTES, 0), *size = xformat(CHUNKED "%02000d", 0);
    assert_status(head, FRAME_TOO_LARGE);
    assert_status(size, FRAME_MALFORMED);
    free(head);
    free(size);
}

static void a_damaged_request_gets_one_verdict_however_it_is_split(void **state)
{
    (void)state;
    static const char DAMAGE[] = "\r\n :;0f\t\x80";
    uint64_t seed = 1;
    for (int i = 0; i < 6000; i++) {
        char *request = xstrdup(HELLOS[i % COUNT_OF(HELLOS)]);
        size_t length = strlen(request);
        for (int n = 0; n <= i % 2; n++)
            request[random_below(&seed, length)] = DAMAGE[random_below(&seed, sizeof DAMAGE)];
        reading whole = read_in_pieces(request, length, length);
        reading split = read_in_pieces(request, length, 1 + random_below(&seed, 5));
        assert_int_equal(whole.status, split.status);
        assert_string_equal(buf_text(&whole.body), buf_text(&split.body));
        reading_free(&whole);
        reading_free(&split);
        free(request);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_request_reads_the_same_in_pieces_of_any_size),
        cmocka_unit_test(what_a_proxy_might_frame_otherwise_is_refused),
        cmocka_unit_test(sizes_are_refused_before_their_bytes_come),
        cmocka_unit_test(a_damaged_request_gets_one_verdict_however_it_is_split),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
