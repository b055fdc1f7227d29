#include "tests/unit/unit.h"

#include "deploy/baton/client/terminal.h"

static void control_characters_are_spelled_out_and_other_text_is_kept(void **state)
{
    (void)state;
    static const char text[] = "\033[2J\a\0\x7f\xc2\x9b \xc2\xa9 日本\t\r\n";
    buf out = {0};
    terminal_escape(&out, text, sizeof text - 1, TEXT_MANY_LINES);
    assert_string_equal(out.data, "\\x1b[2J\\x07\\x00\\x7f\\x9b © 日本\t\n");
    buf_truncate(&out, 0);
    terminal_escape(&out, "a\t\r\n", 4, TEXT_ONE_LINE);
    assert_string_equal(out.data, "a\\x09\\x0d\\x0a");
    buf_free(&out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(control_characters_are_spelled_out_and_other_text_is_kept)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
