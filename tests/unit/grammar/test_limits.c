/* Schemas and grammars that are unsupported, malformed or far too costly fail by themselves, and say why. */
#include "base/macros.h"
#include "tests/unit/grammar/support.h"

/* Takes the schema. */
static void assert_refused(json_t *schema, const char *words)
{
    assert_non_null(schema);
    grammar_builder *b = grammar_begin(NULL);
    buf grammar = {0};
    error err;
    if (grammar_finish(b, grammar_json_schema(b, schema, schema), &grammar, &err))
        fail_msg("no error about %s", words);
    assert_contains(err.message, words);
    json_decref(schema);
}

/* Single quotes stand for double ones. */
static json_t *parse(const char *text)
{
    char *copy = xstrdup(text);
    for (char *quote; (quote = strchr(copy, '\''));)
        *quote = '"';
    json_t *value = json_loads(copy, 0, NULL);
    free(copy);
    return value;
}

static void what_cannot_be_honoured_is_named(void **state)
{
    static const char *const CASES[][2] = {
        {"{'not': {}}", "no output"},
        {"{'properties': {'a': {'items': {'contains': {}}}}}", "\"contains\""},
        {"{'patternProperties': {'(': {}}}", "patternProperties"},
        {"{'type': 'array', 'uniqueItems': true}", "uniqueItems"},
        {"{'type': 'integer', 'multipleOf': 0}", "multipleOf"},
        {"{'type': 'text'}", "\"type\""},
        {"{'minLength': -1}", "minLength"},
        {"{'maximum': '3'}", "maximum"},
        {"{'required': [1]}", "required"},
        {"{'minProperties': 2}", "minProperties"},
        {"{'properties': {'a': 3}}", "a schema must be"},
        {"{'dependencies': {'a': [1]}}", "dependency"},
        {"{'oneOf': [{'const': 1}, {'const': 1.0}]}", "no output"},
        {"{'$ref': 'other.json#/a'}", "$ref"},
        {"{'$ref': '#/$defs/missing'}", "$ref"},
        {"{'enum': [[1]], 'minItems': 1}", "enum"},
        {"{'enum': ['a'], 'pattern': 'b'}", "no output"},
        {"{'pattern': '^a+b+$', 'maxLength': 1}", "no output"},
        {"{'pattern': 'a.{30}$', 'maxLength': 99}", "too large"},
        {"{'$ref': '#'}", "nested"},
        {"{'enum': []}", "no output"},
        {"{'type': 'integer', 'minimum': 0.2, 'maximum': 0.8}", "no output"},
        {"{'type': 'number', 'minimum': 1e300}", "no output"},
        {"{'properties': {'a': {'$ref': '#'}}, 'required': ['a']}", "no output"},
    };
    static const char *const PATTERNS[] = {"(?<!a)", "(a)\\1",  "\\b",         "\\p{Greek}", "a(?i)",
                                           "(a",     "a)",      "[a",          "[]",         "[b-a]",
                                           "*",      "a**",     "a{2,1}",      "a{1",        "a{99999999999}",
                                           "\\",     "\\ud800", "\\Uffffffff", "(?<"};
    (void)state;
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_refused(parse(CASES[i][0]), CASES[i][1]);
    for (size_t i = 0; i < COUNT_OF(PATTERNS); i++)
        assert_refused(json_pack("{ss}", "pattern", PATTERNS[i]), "\"pattern\"");
}

static void annotations_change_nothing(void **state)
{
    json_t *schema =
        parse("{'type': 'integer', 'title': 't', 'default': 1, 'format': 'int32', 'x-unit': {'not': 1},"
              " 'minimum': null, '$defs': {'unused': {'not': {}}}}");
    matcher *m = open_schema(*state, schema);
    assert_true(accepts(*state, m, "-5"));
    matcher_close(m);
    json_decref(schema);
}

static json_t *numbered_list(int count, const char *format)
{
    json_t *list = json_array();
    for (int i = 0; i < count; i++)
        json_array_append_new(list, json_sprintf("%u%s", (unsigned)random_mix(i), format));
    return list;
}

static void deep_and_large_schemas_are_refused(void **state)
{
    (void)state;
    json_t *deep = json_object(), *doubling = json_object(), *branches = json_array();
    for (int i = 0; i < 1000; i++)
        deep = json_pack("{so}", "items", deep);
    assert_refused(deep, "nested");
    assert_refused(parse("{'allOf': [{'$ref': '#'}], 'type': 'string'}"), "nested");
    for (int i = 0; i < 40; i++)
        doubling = json_pack("{s[Oo]}", "allOf", doubling, doubling);
    json_object_set_new(doubling, "minLength", json_integer(1));
    assert_refused(doubling, "too large");
    assert_refused(json_pack("{so}", "enum", numbered_list(100000, "")), "too large");
    for (int i = 0; i < 5000; i++)
        json_array_append_new(branches, json_pack("{si}", "const", i));
    assert_refused(json_pack("{so}", "oneOf", branches), "too large");
    char brackets[2000];
    assert_refused(json_pack("{ss%}", "pattern", memset(brackets, '(', sizeof brackets), sizeof brackets),
                   "nested");
}

/* `count` branches that each meet the definition and `outer` anew. Takes both. */
static json_t *branches_into(json_t *definition, json_t *outer, int count)
{
    json_t *branches = json_array();
    for (int i = 0; i < count; i++)
        json_array_append_new(branches, json_pack("{ss,si}", "$ref", "#/$defs/a", "maxLength", i));
    json_object_set_new(outer, "anyOf", branches);
    json_object_set_new(outer, "$defs", json_pack("{so}", "a", definition));
    return outer;
}

static void long_keys_and_lists_count_as_work(void **state)
{
    (void)state;
    char text[1 << 16] = "";
    memset(text, 'a', sizeof text - 1);
    assert_refused(branches_into(json_pack("{s{sb}}", "properties", text, true), json_object(), 1000),
                   "too large");
    json_t *unequal = json_pack("{soss}", "enum", numbered_list(10000, ""), "const", "");
    assert_refused(branches_into(json_object(), unequal, 1000), "too large");
}

static void large_plain_schemas_are_served(void **state)
{
    json_t *names = numbered_list(1000, "_field"), *properties = json_object(),
           *values = numbered_list(10000, "");
    for (size_t i = 0; i < json_array_size(names); i++)
        json_object_set_new(properties, json_string_value(json_array_get(names, i)),
                            json_pack("{ss}", "type", "integer"));
    json_object_set_new(properties, "last", json_pack("{so}", "enum", values));
    json_t *schema = json_pack("{so}", "properties", properties);
    matcher *m = open_schema(*state, schema);
    buf text = {0};
    buf_append_text(&text, "{");
    for (size_t i = 0; i < 200; i++)
        buf_format(&text, "\"%s\": 1,\n  ", json_string_value(json_array_get(names, i)));
    buf_format(&text, "\"last\": \"%s\"}", json_string_value(json_array_get(values, 777)));
    assert_true(masks_allow(*state, m, text.data));
    buf_free(&text);
    matcher_close(m);
    json_decref(schema);
    json_decref(names);
}

/* Says `filler` over and over until the matcher gives up. */
static void assert_gives_up(rig *r, const char *schema_text, const char *start, char filler)
{
    json_t *schema = parse(schema_text);
    matcher *m = open_schema(r, schema), *bystander = open_schema(r, schema);
    matcher_mask_slot mask;
    error err = {""};
    for (int i = 0; i < 5000 && matcher_mask(m, false, &mask, &err); i++) {
        if (!matcher_accept(m, r->byte_tokens[(uint8_t)(*start ? *start++ : filler)]))
            break;
        matcher_commit(m);
        mask_cache_begin_step(r->masks);
    }
    assert_non_null(matcher_failure(m));
    assert_contains(matcher_failure(m), "the constraint");
    assert_null(matcher_failure(bystander));
    assert_ok(matcher_mask(bystander, false, &mask, &err), err);
    matcher_close(m);
    matcher_close(bystander);
    json_decref(schema);
}

static void an_ambiguous_grammar_fails_only_its_own_matcher(void **state)
{
    assert_gives_up(*state, "{'anyOf': [{'items': {'$ref': '#'}}, {'items': {'$ref': '#'}, 'maxItems': 9}]}",
                    "", '[');
    assert_gives_up(*state, "{'pattern': '^((a{1,999}){1,999}){1,999}$'}", "\"", 'a');
    assert_gives_up(*state, "{'pattern': '^b(a?){999999}$'}", "\"b", 'a');
}

static void each_option_of_a_wide_choice_counts_as_work(void **state)
{
    enum { N_OPTIONS = 1000, CHOICE = 1, ENDLESS, EMPTY };
    word_vec words = {0};
    int32_t start[] = {0, RULE_REPEAT, REPEAT_WORDS, CHOICE, 1000, 1000, RULE_CHOICE, N_OPTIONS};
    int32_t end[] = {EMPTY, RULE_SEQUENCE, 1, ENDLESS, RULE_SEQUENCE, 0};
    vec_append(&words, start, COUNT_OF(start));
    for (int i = 1; i < N_OPTIONS; i++)
        vec_push(&words, ENDLESS);
    vec_append(&words, end, COUNT_OF(end));
    error err;
    assert_null(open_bytes(*state, &(buf){(char *)words.items, words.count * sizeof *words.items, 0}, &err));
    assert_contains(err.message, "too much work");
    vec_free(&words);
}

static void left_recursion_is_refused_by_the_worker(void **state)
{
    int32_t words[] = {0, RULE_CHOICE, 2, 1, 2, RULE_SEQUENCE, 2, 0, 2, RULE_TEXT, 1, 'a'};
    error err;
    assert_null(open_bytes(*state, &(buf){(char *)words, sizeof words, 0}, &err));
    assert_contains(err.message, "too much work");
}

static void damaged_grammars_are_refused_or_run_safely(void **state)
{
    static const int32_t ODD[] = {-1,  0,   1,    2,      3,        4,         5,
                                  255, 256, 1100, 0xd800, 0x110000, INT32_MAX, INT32_MIN};
    rig *r = *state;
    grammar_builder *b = grammar_begin(NULL);
    buf whole = {0};
    error err;
    json_t *schema =
        parse("{'properties': {'a': {'pattern': '^a+b+$', 'maxLength': 5}}, 'additionalProperties': {}}");
    assert_ok(grammar_finish(b, grammar_arguments(b, schema, NULL), &whole, &err), err);
    json_decref(schema);
    int n_refused = 0, n_trials = 1500;
    for (int trial = 0; trial < n_trials; trial++) {
        buf damaged = {xmemdup(whole.data, whole.length), whole.length, 0};
        ((int32_t *)damaged.data)[random_below(&r->random, whole.length / 4)] = ODD[trial % COUNT_OF(ODD)];
        if (trial % 10 == 0)
            damaged.length = random_below(&r->random, whole.length);
        matcher *m = open_bytes(r, &damaged, &err);
        matcher_mask_slot mask;
        n_refused += !m;
        for (const char *text = "{\"é\": [1], \"a\": \"ab\"}";
             m && *text && matcher_mask(m, false, &mask, &err); text++) {
            matcher_accept(m, r->byte_tokens[(uint8_t)*text]);
            mask_cache_begin_step(r->masks);
        }
        matcher_close(m);
        buf_free(&damaged);
    }
    assert_in_range(n_refused, n_trials / 2, n_trials - 100);
    buf_free(&whole);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_cannot_be_honoured_is_named),
        cmocka_unit_test(annotations_change_nothing),
        cmocka_unit_test(deep_and_large_schemas_are_refused),
        cmocka_unit_test(long_keys_and_lists_count_as_work),
        cmocka_unit_test(large_plain_schemas_are_served),
        cmocka_unit_test(an_ambiguous_grammar_fails_only_its_own_matcher),
        cmocka_unit_test(each_option_of_a_wide_choice_counts_as_work),
        cmocka_unit_test(left_recursion_is_refused_by_the_worker),
        cmocka_unit_test(damaged_grammars_are_refused_or_run_safely),
    };
    return cmocka_run_group_tests(tests, rig_setup, rig_teardown);
}
