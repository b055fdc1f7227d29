#include <jansson.h>

#include "base/random.h"
#include "base/utf8.h"
#include "tests/unit/unit.h"

/* jansson has a UTF-8 reader and writer of its own. */
static void every_code_point_is_written_and_read_as_jansson_does(void **state)
{
    (void)state;
    buf escaped = {0}, ours = {0};
    buf_append_byte(&escaped, '"');
    for (int32_t code = 1; code <= 0x10ffff; code += code == 0xd7ff ? 0x801 : code <= 0x10000 ? 1 : 0x1fff) {
        if (code < 0x10000)
            buf_format(&escaped, "\\u%04x", code);
        else
            buf_format(&escaped, "\\u%04x\\u%04x", 0xd7c0 + (code >> 10), 0xdc00 + (code & 0x3ff));
        size_t start = ours.length, at = start;
        utf8_append(&ours, code);
        text_span text = {ours.data, ours.length};
        assert_true(utf8_next(text, &at) == code && at == ours.length);
        assert_true(utf8_previous(text, &at) == code && at == start);
    }
    buf_append_byte(&escaped, '"');
    json_t *theirs = json_loads(escaped.data, JSON_DECODE_ANY, NULL);
    assert_string_equal(ours.data, json_string_value(theirs));
    json_decref(theirs);
    buf_free(&escaped);
    buf_free(&ours);
}

static void text_is_valid_when_jansson_takes_it(void **state)
{
    (void)state;
    static const char EDGES[] = "a\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xed\xef\xf0\xf4\xf5";
    uint64_t seed = 1;
    for (int round = 0; round < 100000; round++) {
        char bytes[UTF8_MAX_BYTES];
        text_span text = {bytes, 1 + random_below(&seed, sizeof bytes)};
        for (size_t i = 0; i < text.length; i++)
            bytes[i] = EDGES[random_below(&seed, sizeof EDGES - 1)];
        json_t *theirs = json_stringn(bytes, text.length);
        assert_int_equal(utf8_is_valid(text), theirs != NULL);
        json_decref(theirs);
    }
}

static void a_cut_loses_only_the_unfinished_character(void **state)
{
    (void)state;
    static const size_t KEPT[] = {0, 1, 1, 3, 3, 3, 6, 6, 6, 6, 10};
    for (size_t length = 0; length <= 10; length++)
        assert_int_equal(utf8_whole_length((text_span){"aé世😀", length}), KEPT[length]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_code_point_is_written_and_read_as_jansson_does),
        cmocka_unit_test(text_is_valid_when_jansson_takes_it),
        cmocka_unit_test(a_cut_loses_only_the_unfinished_character),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
