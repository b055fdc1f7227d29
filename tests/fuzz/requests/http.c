/* A connection's bytes. The requests in them must be the same in whatever pieces they arrive. */
#include "router/http/framing.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_BODY_BYTES = 1000 };

typedef struct {
    text_span unread;
    size_t piece_bytes;
    struct evbuffer *input;
} client;

static bool send_more(client *c)
{
    size_t length = MIN(c->piece_bytes, c->unread.length);
    evbuffer_add(c->input, c->unread.data, length);
    c->unread = (text_span){c->unread.data + length, c->unread.length - length};
    return length > 0;
}

static frame_status read_body(client *c, const http_head *head, buf *story)
{
    body_frame frame = frame_body_start(head);
    buf body = {0};
    frame_status status;
    while ((status = frame_body(&frame, c->input, MAX_BODY_BYTES, &body)) == FRAME_INCOMPLETE && send_more(c))
        continue;
    CHECK(body.length <= MAX_BODY_BYTES);
    CHECK(status != FRAME_COMPLETE || head->chunked || body.length == head->body_bytes);
    buf_append(story, body.data, body.length);
    buf_free(&body);
    return status;
}

static bool read_request(client *c, buf *story)
{
    http_head head = {0};
    frame_status status;
    while ((status = frame_head(c->input, &head.text)) == FRAME_INCOMPLETE && send_more(c))
        continue;
    if (status == FRAME_COMPLETE && !http_head_parse(&head, &(error){0}))
        status = FRAME_MALFORMED;
    if (status == FRAME_COMPLETE) {
        buf_format(story, "%s %s %d", head.method, head.path, head.keep_alive);
        for (size_t i = 0; i < head.fields.count; i++)
            CHECK(!strpbrk(head.fields.items[i].value, "\r\n") && !strpbrk(head.fields.items[i].name, " \t"));
        status = read_body(c, &head, story);
    }
    buf_format(story, "[%d]", status);
    http_head_free(&head);
    return status == FRAME_COMPLETE;
}

static buf read_all(text_span bytes, size_t piece_bytes)
{
    client c = {bytes, piece_bytes, evbuffer_new()};
    buf story = {0};
    while (read_request(&c, &story))
        continue;
    evbuffer_free(c.input);
    return story;
}

static void run(text_span input)
{
    buf whole = read_all(input, SIZE_MAX), split = read_all(input, 1 + fuzz_hash(input) % 16);
    CHECK(fuzz_equal(&whole, &split));
    buf_free(&whole);
    buf_free(&split);
}

static void setup(void)
{
    fuzz_seed_text("GET http://a/health?b HTTP/1.0\nConnection: keep-alive, x\n\n\r\nGET / HTTP/1.1\r\n\r\n");
    fuzz_seed_text("POST /v1/messages HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n{}");
    fuzz_seed_text("POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\n{}\r\n0\r\nA: b\r\n\r\n");
}

FUZZ_PART('h', setup, run, NULL)
