#include "tests/unit/unit.h"

#include "base/macros.h"
#include "base/random.h"
#include "deploy/baton/client/sse.h"

static bool collect(void *context, const char *data, size_t length, error *err)
{
    assert_int_equal(strlen(data), length);
    buf_format(context, "<%s>", data);
    return strcmp(data, "bad") != 0 || FAIL(err, "refused");
}

static void events_are_the_same_however_the_bytes_are_cut(void **state)
{
    (void)state;
    static const char stream[] = ": comment\n\ndata: one\n\nevent: x\r\ndata:two\r\ndata:  lines\r\n\r\n"
                                 "data: three\r\rdata:\n\ndata: unfinished\n";
    uint64_t seed = 3;
    for (uint32_t round = 1; round < 300; round++) {
        buf seen = {0};
        sse_reader reader = {.on_event = collect, .context = &seen};
        error err;
        for (size_t at = 0, length; at < sizeof stream - 1; at += length) {
            length = random_below(&seed, 2 + round / 3);
            length = MIN(length, sizeof stream - 1 - at);
            assert_ok(sse_feed(&reader, stream + at, length, &err), err);
        }
        assert_string_equal(buf_text(&seen), "<one><two\n lines><three><>");
        sse_free(&reader);
        buf_free(&seen);
    }
}

static void a_refused_or_endless_event_ends_the_stream(void **state)
{
    (void)state;
    static const char stream[] = "data: bad\n\ndata: later\n\n";
    static char block[1 << 20];
    buf seen = {0};
    sse_reader reader = {.on_event = collect, .context = &seen};
    error err;
    assert_false(sse_feed(&reader, stream, sizeof stream - 1, &err));
    assert_string_equal(buf_text(&seen), "<bad>");

    memset(block, 'x', sizeof block);
    for (size_t fed = 0; fed < SSE_MAX_EVENT_BYTES; fed += sizeof block)
        assert_ok(sse_feed(&reader, block, sizeof block, &err), err);
    assert_false(sse_feed(&reader, block, 1, &err));
    assert_contains(err.message, "larger than");
    sse_free(&reader);
    buf_free(&seen);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(events_are_the_same_however_the_bytes_are_cut),
        cmocka_unit_test(a_refused_or_endless_event_ends_the_stream),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
