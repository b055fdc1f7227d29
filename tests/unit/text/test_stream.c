#include "base/file.h"
#include "base/random.h"
#include "router/text/text_stream.h"
#include "tests/unit/unit.h"

/* Pushes `bytes` in pieces that end after byte i wherever bit i of `cuts` is set. True if a stop string hit.
 */
static bool run(const stop_set *stops, const char *bytes, size_t length, uint32_t cuts, buf *text)
{
    text_stream stream = {.stops = stops};
    bool stopped = false;
    for (size_t start = 0, i = 0; i < length && !stopped; i++) {
        if (i + 1 < length && !(cuts >> i & 1))
            continue;
        stopped = text_stream_push(&stream, bytes + start, i + 1 - start, true, text);
        start = i + 1;
        json_t *only_if_utf8 = json_stringn(buf_text(text), text->length);
        assert_non_null(only_if_utf8);
        json_decref(only_if_utf8);
    }
    stopped = stopped || text_stream_finish(&stream, true, text);
    text_stream_free(&stream);
    return stopped;
}

static void expect_however_split(const stop_set *stops, const char *bytes, size_t length, const char *wanted,
                                 size_t wanted_length, bool stopped)
{
    for (uint32_t cuts = 0; cuts < 1u << (length ? length - 1 : 0); cuts++) {
        buf text = {0};
        assert_int_equal(run(stops, bytes, length, cuts, &text), stopped);
        assert_int_equal(text.length, wanted_length);
        assert_memory_equal(buf_text(&text), wanted, wanted_length);
        buf_free(&text);
    }
}

static void broken_bytes_are_replaced_as_python_replaces_them(void **state)
{
    (void)state;
    error err;
    json_error_t why;
    buf file = {0};
    assert_ok(file_read_text("tests/data/text/utf8_replace.json", 1 << 20, &file, &err), err);
    json_t *root = json_loads(buf_text(&file), JSON_ALLOW_NUL, &why), *cases = json_object_get(root, "cases");
    assert_true(json_array_size(cases) > 400);
    for (size_t i = 0; i < json_array_size(cases); i++) {
        const json_t *input = json_array_get(json_array_get(cases, i), 0);
        const json_t *wanted = json_array_get(json_array_get(cases, i), 1);
        char bytes[16];
        for (size_t j = 0; j < json_array_size(input); j++)
            bytes[j] = (char)json_integer_value(json_array_get(input, j));
        expect_however_split(&(stop_set){0}, bytes, json_array_size(input), json_string_value(wanted),
                             json_string_length(wanted), false);
    }
    json_decref(root);
    buf_free(&file);
}

static void random_word(uint64_t *seed, uint32_t max_letters, buf *out)
{
    static const char *const LETTERS[] = {"a", "a", "b", "é"};
    for (uint32_t n = 1 + random_below(seed, max_letters); n; n--)
        buf_append_text(out, LETTERS[random_below(seed, 4)]);
}

/* By brute force: the first stop string to end, and the longest of those that end there. */
static bool find_cut(const stop_set *stops, const buf *text, size_t *length)
{
    for (size_t end = 1; end <= text->length; end++)
        for (size_t start = 0; start < end; start++)
            for (size_t i = 0; i < stops->count; i++)
                if (stops->items[i].length == end - start &&
                    !memcmp(stops->items[i].text, text->data + start, end - start)) {
                    *length = stops->kept ? end : start;
                    return true;
                }
    *length = text->length;
    return false;
}

static void text_is_cut_at_the_first_stop_string_however_it_is_split(void **state)
{
    (void)state;
    for (uint64_t trial = 0; trial < 1500; trial++) {
        uint64_t seed = trial;
        stop_set stops = {.kept = trial % 4 == 0};
        buf text = {0};
        for (uint32_t n = 1 + random_below(&seed, 3); n; n--) {
            random_word(&seed, 5, &text);
            stop_set_add(&stops, buf_text(&text), text.length);
            buf_truncate(&text, 0);
        }
        random_word(&seed, 7, &text);
        size_t length;
        bool stopped = find_cut(&stops, &text, &length);
        expect_however_split(&stops, buf_text(&text), text.length, buf_text(&text), length, stopped);
        buf_free(&text);
        stop_set_free(&stops);
    }
}

static void only_a_possible_stop_string_is_held_back(void **state)
{
    (void)state;
    stop_set stops = {0};
    stop_set_add(&stops, "END", 3);
    text_stream stream = {.stops = &stops};
    buf text = {0};
    assert_false(text_stream_push(&stream, "the EN", 6, true, &text));
    assert_string_equal(buf_text(&text), "the ");
    assert_false(text_stream_push(&stream, "TRY", 3, true, &text));
    assert_string_equal(buf_text(&text), "the ENTRY");

    assert_false(text_stream_push(&stream, " END E", 6, false, &text));
    assert_true(text_stream_push(&stream, "ND!", 3, true, &text));
    assert_string_equal(buf_text(&text), "the ENTRY END ");
    text_stream_free(&stream);
    stop_set_free(&stops);
    buf_free(&text);
}

static void an_unfinished_last_character_can_complete_a_stop_string(void **state)
{
    (void)state;
    stop_set stops = {0};
    stop_set_add(&stops, "b\xef\xbf\xbd", 4);
    expect_however_split(&stops, "ab\xf0\x9f", 4, "a", 1, true);
    stop_set_free(&stops);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(broken_bytes_are_replaced_as_python_replaces_them),
        cmocka_unit_test(text_is_cut_at_the_first_stop_string_however_it_is_split),
        cmocka_unit_test(only_a_possible_stop_string_is_held_back),
        cmocka_unit_test(an_unfinished_last_character_can_complete_a_stop_string),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
