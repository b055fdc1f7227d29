/* Regular expressions, EBNF, word lists and arguments in any order. */
#include "base/macros.h"
#include "tests/unit/grammar/support.h"

/* Each text starts with + if it must be accepted, and with - if not. */
static void expect(rig *r, grammar_builder *b, grammar_node root, const char *const *texts)
{
    matcher *m = open_built(r, b, root);
    for (; *texts; texts++)
        if (masks_allow(r, m, *texts + 1) != (**texts == '+'))
            fail_msg("%s", *texts);
    buf text = {0};
    random_walk(r, m, 30, true, &text);
    buf_free(&text);
    matcher_close(m);
}

static void a_regex_matches_the_whole_text_without_escapes(void **state)
{
    static const char *const CASES[][7] = {
        {"a\"b\\n|c", "+a\"b\n", "+c", "-cc", "-a\\\"b\\n"},
        {"^(yes|no)$", "+yes", "-yes ", "-"},
        {"(?i)[a-c]x{2}", "+BXx", "-dxx"},
        {"\\p{Lu}\\P{L}{", "+É1{", "-é1{", "-Éa{"},
        {"(?=.*\\d)(?!.*aa)\\w{3}", "+a1a", "-aa1", "-abc", "-a1"},
        {"(?s).*;", "+a\n;;", "-a"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        grammar_builder *b = grammar_begin(NULL);
        expect(*state, b, grammar_regex(b, CASES[i][0], strlen(CASES[i][0])), CASES[i] + 1);
    }
}

static void ebnf_has_rules_literals_classes_counts_and_recursion(void **state)
{
    static const char *const CASES[][7] = {
        {("\xef\xbb\xbf# sums\r\nroot ::= sum \"=\" # why\r\nsum ::= sum [+-] an-item\r\n  | an-item\r\n"
          "an-item ::= [0-9]{1,2} | \"(\" sum \")\"\r\n"),
         "+1+(22-3)=", "-1+=", "-123=", "-(1="},
        {"root ::= (\"a.\\\"\\n\\u00e9#\" | [^\\]a-z[]) 'b'? .{2}", "+a.\"\né#xy", "+Abxy", "-]xy",
         "-ax\"\né#xy"},
        {"root ::= \"\" | \"x\"+ root", "+", "+xxx", "-y"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        grammar_builder *b = grammar_begin(NULL);
        expect(*state, b, grammar_ebnf(b, CASES[i][0], strlen(CASES[i][0])), CASES[i] + 1);
    }
}

static void a_bad_grammar_is_refused_with_its_cause(void **state)
{
    static const char *const CASES[][2] = {
        {"a ::= \"x\"", "\"root\""},          {"root ::= b", "\"b\""},
        {"start: \"x\"", "::=, in line 1"},   {"root ::=\n\"x", "not closed, in line 2"},
        {"root ::= (\"x\"", "not closed"},    {"root ::= \"x\"{2,1}", "count"},
        {"root ::= \"x\" )", "must start"},   {"root ::= \"x\"\nroot ::= \"y\"", "twice"},
        {"root ::= \"x\" root", "no output"},
    };
    (void)state;
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        grammar_builder *b = grammar_begin(NULL);
        error err;
        assert_false(grammar_finish(b, grammar_ebnf(b, CASES[i][0], strlen(CASES[i][0])), &(buf){0}, &err));
        assert_contains(err.message, CASES[i][1]);
    }
}

static void a_banned_word_may_stand_only_inside_another(void **state)
{
    json_t *words = json_pack("[ss]", "fox", "red cat");
    grammar_builder *b = grammar_begin(NULL);
    expect(*state, b, grammar_text_without_words(b, words),
           (const char *[]){"+", "+foxes outfox a red hat", "-fox", "-a fox.", "-\nred cat\n", NULL});
    json_decref(words);
}

static void arguments_come_in_any_order_but_only_once(void **state)
{
    json_t *schema = json_pack("{s{s{}s{}s{}}s[s]}", "properties", "a", "b", "c", "required", "b");
    grammar_builder *b = grammar_begin(NULL);
    expect(*state, b, grammar_arguments(b, schema, NULL),
           (const char *[]){"+{\"c\":1, \"b\":2, \"a\":3}", "+{\"b\":1}", "-{\"c\":1,\"a\":1}", "-{}",
                            "-{\"b\":1,\"b\":1}", "-{\"b\":1,}", NULL});
    json_decref(schema);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_regex_matches_the_whole_text_without_escapes),
        cmocka_unit_test(ebnf_has_rules_literals_classes_counts_and_recursion),
        cmocka_unit_test(a_bad_grammar_is_refused_with_its_cause),
        cmocka_unit_test(a_banned_word_may_stand_only_inside_another),
        cmocka_unit_test(arguments_come_in_any_order_but_only_once),
    };
    return cmocka_run_group_tests(tests, rig_setup, rig_teardown);
}
