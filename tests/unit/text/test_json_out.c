#include <jansson.h>
#include <math.h>

#include "base/dtype.h"
#include "base/random.h"
#include "router/text/json_out.h"
#include "tests/unit/unit.h"

/* Also frees the text. */
static json_t *read_back(buf *text)
{
    json_t *value = json_loadb(buf_text(text), text->length, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    assert_non_null(value);
    buf_free(text);
    return value;
}

static void strings_read_back_unchanged_and_stay_on_one_line(void **state)
{
    (void)state;
    buf text = {0}, out = {0};
    for (int byte = 0; byte < 128; byte++)
        buf_append_byte(&text, (char)byte);
    buf_append_text(&text, "é北🙂…\xc2\x85\u2028\u2029");
    json_out_string(&out, text.data, text.length);
    assert_null(strpbrk(buf_text(&out), "\r\n"));
    assert_contains(buf_text(&out), "é北🙂…\\u0085\\u2028\\u2029");
    json_t *value = read_back(&out);
    assert_int_equal(json_string_length(value), text.length);
    assert_memory_equal(json_string_value(value), text.data, text.length);
    json_decref(value);
    buf_free(&text);
}

static float logprob_read_back(float logprob)
{
    buf out = {0};
    json_out_logprob(&out, logprob);
    json_t *value = read_back(&out);
    assert_true(json_is_real(value));
    float result = (float)json_real_value(value);
    json_decref(value);
    return result;
}

static void log_probabilities_keep_every_bit(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (int i = 0; i < 20000; i++) {
        float logprob = -float_from_bits(random_below(&seed, float_to_bits(9999.0f)));
        assert_int_equal(float_to_bits(logprob_read_back(logprob)), float_to_bits(logprob));
    }
    assert_true(logprob_read_back(0) == 0);
    assert_true(logprob_read_back(-INFINITY) == -9999);
}

static void integers_and_broken_text_are_written_as_json(void **state)
{
    (void)state;
    buf out = {0};
    json_out_integer(&out, INT64_MIN);
    json_out_integers(&out, (int32_t[]){0, -7, INT32_MAX}, 3);
    json_out_text(&out, "a\xe5\x8c");
    json_out_text(&out, NULL);
    assert_string_equal(buf_text(&out), "-9223372036854775808[0,-7,2147483647]\"a\ufffd\"null");
    buf_free(&out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(strings_read_back_unchanged_and_stay_on_one_line),
        cmocka_unit_test(log_probabilities_keep_every_bit),
        cmocka_unit_test(integers_and_broken_text_are_written_as_json),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
