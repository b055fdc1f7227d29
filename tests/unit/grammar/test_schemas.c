/* Schemas against jsonschema's verdicts (tests/fixtures/make_schemas.py), and against arithmetic. */
#include <stdio.h>
#include <time.h>

#include "base/file.h"
#include "base/macros.h"
#include "tests/unit/grammar/support.h"

static void for_each_case(rig *r, void (*check)(rig *r, matcher *m, const json_t *entry))
{
    error err;
    json_t *file = file_read_json("tests/data/schemas.json", &err), *entry;
    assert_ok(file, err);
    size_t i;
    json_array_foreach(json_object_get(file, "cases"), i, entry)
    {
        matcher *m = open_schema(r, json_object_get(entry, "schema"));
        check(r, m, entry);
        matcher_close(m);
    }
    assert_true(i > 20);
    json_decref(file);
}

static void check_verdicts(rig *r, matcher *m, const json_t *entry)
{
    size_t i;
    json_t *text;
    json_array_foreach(json_object_get(entry, "valid"), i,
                       text) for (int tokenisation = 0; tokenisation < 4;
                                  tokenisation++) if (!masks_allow(r, m, json_string_value(text)))
        fail_msg("refused %s", json_string_value(text));
    json_array_foreach(json_object_get(entry, "invalid"), i,
                       text) if (masks_allow(r, m, json_string_value(text)) ||
                                 accepts(r, m, json_string_value(text)))
        fail_msg("accepted %s", json_string_value(text));
}

static void valid_texts_pass_in_any_tokenisation_and_invalid_ones_do_not(void **state)
{
    for_each_case(*state, check_verdicts);
}

static void check_masks(rig *r, matcher *m, const json_t *entry)
{
    (void)entry;
    buf text = {0};
    for (int walk = 0; walk < 4; walk++)
        random_walk(r, m, 60, true, &text);
    buf_free(&text);
}

static void a_mask_holds_exactly_the_tokens_that_are_accepted(void **state)
{
    for_each_case(*state, check_masks);
}

/* The cluster tests name a file in BATON_WALKS, and put its texts to jsonschema and Pydantic. */
static void check_walks(rig *r, matcher *m, const json_t *entry)
{
    const char *path = getenv("BATON_WALKS");
    FILE *out = path ? fopen(path, "a") : NULL;
    buf text = {0};
    int n_ended = 0;
    for (int walk = 0; walk < 200; walk++) {
        if (!random_walk(r, m, 1000, false, &text))
            continue;
        n_ended++;
        json_t *line = json_pack("[Os%]", json_object_get(entry, "name"), text.data, text.length);
        assert_non_null(line);
        json_error_t problem;
        json_t *value = json_loadb(text.data, text.length, JSON_DECODE_ANY | JSON_ALLOW_NUL, &problem);
        if (!value && json_error_code(&problem) != json_error_null_byte_in_key)
            fail_msg("%s in %s", problem.text, text.data);
        if (out && json_dumpf(line, out, 0) == 0)
            fputc('\n', out);
        json_decref(value);
        json_decref(line);
    }
    if (n_ended <= 150)
        fail_msg("only %d walks end in %s", n_ended, json_string_value(json_object_get(entry, "name")));
    buf_free(&text);
    if (out)
        fclose(out);
}

static void random_walks_end_in_json(void **state)
{
    for_each_case(*state, check_walks);
}

static void bounds_admit_exactly_the_numbers_between_them(void **state)
{
    rig *r = *state;
    for (int trial = 0; trial < 200; trial++) {
        bool whole = trial % 2, open = trial % 3 == 0;
        int scale = whole ? 1 : 100, spread = trial % 5 ? 1100 : 12;
        int low = (int)random_below(&r->random, 2 * spread) - spread,
            high = low + 2 + (int)random_below(&r->random, spread);
        char text[200];
        snprintf(text, sizeof text, "{\"type\": \"%s\", \"%sinimum\": %g, \"%saximum\": %g}",
                 whole ? "integer" : "number", open ? "exclusiveM" : "m", (double)low / scale,
                 open ? "exclusiveM" : "m", (double)high / scale);
        matcher *m = open_schema_text(r, text);
        for (int value = low - 120; value <= high + 120; value++) {
            snprintf(text, sizeof text, "%g", (double)value / scale);
            assert_int_equal(accepts(r, m, text), low + open <= value && value <= high - open);
        }
        assert_false(accepts(r, m, "01") || accepts(r, m, "-0") || accepts(r, m, "1.") || accepts(r, m, "-"));
        matcher_close(m);
    }
}

static void a_step_admits_exactly_its_multiples(void **state)
{
    static const int STEPS[] = {1, 7, 25, 60, 1000, 1024, 3600, 100000};
    rig *r = *state;
    for (size_t i = 0; i < 2 * COUNT_OF(STEPS); i++) {
        int step = STEPS[i / 2], scale = i % 2 ? 100 : 1;
        char text[64];
        snprintf(text, sizeof text, "{\"multipleOf\": %.10g}", (double)step / scale);
        matcher *m = open_schema_text(r, text);
        for (int trial = 0; trial < 1000; trial++) {
            int value = ((int)random_below(&r->random, 200) - 50) * step;
            value += trial % 2
                         ? (int)random_below(&r->random, step) / (trial % 3 ? 1 : 10) * (trial % 3 ? 1 : 10)
                         : 0;
            snprintf(text, sizeof text, "%.12g", (double)value / scale);
            if (accepts(r, m, text) != (value % step == 0))
                fail_msg("%s in steps of %d/%d", text, step, scale);
        }
        matcher_close(m);
    }
}

static void integers_fit_64_bits(void **state)
{
    matcher *m = open_schema_text(*state, "{\"type\": \"integer\", \"exclusiveMinimum\": -9007199254740993}");
    assert_true(accepts(*state, m, "9223372036854775807") && accepts(*state, m, "-9007199254740992"));
    assert_false(accepts(*state, m, "9223372036854775808") || accepts(*state, m, "-9007199254740993"));
    matcher_close(m);
}

static void dates_follow_the_calendar(void **state)
{
    static const int YEARS[] = {1, 4, 1900, 1996, 2000, 2023, 2024, 2100, 9999};
    matcher *m = open_schema_text(*state, "{\"format\": \"date\"}");
    for (size_t i = 0; i < COUNT_OF(YEARS); i++) {
        for (int day = 0; day < 14 * 33; day++) {
            struct tm date = {.tm_year = YEARS[i] - 1900, .tm_mon = day / 33 - 1, .tm_mday = day % 33};
            char text[48];
            snprintf(text, sizeof text, "\"%04d-%02d-%02d\"", YEARS[i], day / 33, day % 33);
            timegm(&date);
            assert_int_equal(accepts(*state, m, text),
                             date.tm_mon == day / 33 - 1 && date.tm_mday == day % 33);
        }
    }
    matcher_close(m);
}

static void strings_are_utf8_and_escapes_name_whole_characters(void **state)
{
    rig *r = *state;
    static const uint8_t EDGES[] = {0x41, 0x7f, 0x80, 0x8f, 0x90, 0x9f, 0xa0, 0xbf, 0xc0};
    matcher *m = open_schema_text(r, "{\"type\": \"string\"}");
    for (int lead = 0x80; lead <= 0xff; lead++) {
        for (int rest = 0; rest < 9 * 9 * 9; rest++) {
            char text[] = {
                '"', (char)lead, (char)EDGES[rest % 9], (char)EDGES[rest / 9 % 9], (char)EDGES[rest / 81],
                '"'};
            assert_int_equal(accepts_bytes(r, m, text, sizeof text),
                             utf8_valid_length((text_span){text, sizeof text}) == sizeof text);
        }
    }
    assert_true(matcher_accept(m, r->byte_tokens['"']));
    assert_false(mask_has(next_mask(r, m), BEGIN_TOKEN) || mask_has(next_mask(r, m), END_TOKEN));
    matcher_close(m);
    m = open_schema_text(r, "{\"type\": \"string\", \"minLength\": 1, \"maxLength\": 1}");
    assert_true(accepts(r, m, "\"\\ud83e\\uDD8A\"") && accepts(r, m, "\"\\ud7ff\"") &&
                accepts(r, m, "\"\\/\""));
    assert_false(accepts(r, m, "\"\\ud83e\"") || accepts(r, m, "\"\\udd8a\"") || accepts(r, m, "\"\t\""));
    matcher_close(m);
}

static void whitespace_runs_are_capped(void **state)
{
    grammar_builder *b = grammar_begin(NULL);
    matcher *m = open_built(*state, b, grammar_json_object(b));
    char text[64];
    for (int indent = 40; indent <= 41; indent++) {
        snprintf(text, sizeof text, "{\n\n%*s}", indent, "");
        assert_int_equal(accepts(*state, m, text), indent == 40);
    }
    assert_false(accepts(*state, m, "{\n\n\n}") || accepts(*state, m, "{} ") || accepts(*state, m, "[]"));
    matcher_close(m);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(valid_texts_pass_in_any_tokenisation_and_invalid_ones_do_not),
        cmocka_unit_test(a_mask_holds_exactly_the_tokens_that_are_accepted),
        cmocka_unit_test(random_walks_end_in_json),
        cmocka_unit_test(bounds_admit_exactly_the_numbers_between_them),
        cmocka_unit_test(a_step_admits_exactly_its_multiples),
        cmocka_unit_test(integers_fit_64_bits),
        cmocka_unit_test(dates_follow_the_calendar),
        cmocka_unit_test(strings_are_utf8_and_escapes_name_whole_characters),
        cmocka_unit_test(whitespace_runs_are_capped),
    };
    return cmocka_run_group_tests(tests, rig_setup, rig_teardown);
}
