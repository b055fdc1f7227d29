#include <sys/stat.h>

#include "router/api/deepseek_chat.h"
#include "tests/unit/api/fixture.h"
#include "tests/unit/scratch.h"

#define BOS "«<｜begin▁of▁sentence｜>»"
#define EOS "«<｜end▁of▁sentence｜>»"
#define USER "«<｜User｜>»"
#define ASSISTANT "«<｜Assistant｜>»"
#define OPEN "«<think>»"
#define CLOSE "«</think>»"

#define TOOLS "'tools':[{'function':{'name':'f'}},{'function':{'name':'é'}}],"
#define THINKING "'thinking':true,"
#define TWO_TURNS                                                                                            \
    "'messages':[{'role':'system','content':'s'},{'role':'user','content':'a'},"                             \
    "{'role':'assistant','content':'b','reasoning':'r'},{'role':'user','content':'c'}]"
#define ROUND_TRIP                                                                                           \
    "'messages':[{'role':'user','content':'a'},{'role':'assistant','reasoning':'r','tool_calls':["           \
    "{'id':'1','function':{'name':'f','arguments':{'z':'x','a':[1,true]}}},"                                 \
    "{'id':'2','function':{'name':'g','arguments':''}}]},"                                                   \
    "{'role':'tool','tool_call_id':'2','content':'two'},{'role':'tool','tool_call_id':'1','content':'one'}]"
#define CALLS(block)                                                                                         \
    "\n\n<｜DSML｜" block ">\n<｜DSML｜invoke name='f'>\n"                                                 \
    "<｜DSML｜parameter name='z' string='true'>x</｜DSML｜parameter>\n"                                  \
    "<｜DSML｜parameter name='a' string='false'>[1, true]</｜DSML｜parameter>\n</｜DSML｜invoke>\n"    \
    "<｜DSML｜invoke name='g'>\n\n</｜DSML｜invoke>\n</｜DSML｜" block ">" EOS

static const char V32_SCRIPT[] = "encoding/encoding_dsv32.py", V4_SCRIPT[] = "encoding/encoding_dsv4.py";
static const char STAND_INS[] = "tests/data/deepseek";

/* The test model, with the chat format of another family. */
static served_model *posing_as(const char *script, const char *folder)
{
    void *state;
    error err;
    fixture_load_model(&state);
    served_model *m = state;
    chat_template_free(m->chat_template);
    m->config.chat_script = script;
    assert_ok(deepseek_chat_load(folder, script, &m->chat_template, &err), err);
    assert_ok(chat_traits_find(m->chat_template, m->tokenizer, NULL, &m->traits, &err), err);
    return m;
}

static void check_what_both_do(const served_model *m, const char *format_name)
{
    assert_ptr_equal(m->traits.tool_format, tool_format_named(format_name));
    assert_true(m->traits.shows_tools);
    expect_prompt(m, TWO_TURNS, BOS "s" USER "a" ASSISTANT CLOSE "b" EOS USER "c" ASSISTANT CLOSE "$");
    expect_prompt(m, THINKING TWO_TURNS,
                  BOS "s" USER "a" ASSISTANT CLOSE "b" EOS USER "c" ASSISTANT OPEN "$");
    expect_thought(m, "'reasoning_effort':'low'", THOUGHT_OPEN);
    expect_thought(m, "", THOUGHT_NONE);
    expect_prompt(m, "'add_generation_prompt':false", USER "hi$");
    expect_prompt(
        m, "'continue_final_message':true,'messages':[{'role':'user'},{'role':'assistant','content':'b '}]",
        ASSISTANT CLOSE "b $");
    expect_prompt(m, "'messages':[{'role':'user','content':'a'},{'role':'system','content':'b'}]",
                  BOS USER "a\n\nb" ASSISTANT CLOSE "$");
    expect_prompt(
        m, "'tools':[{'function':{'name':'<think>{x}'}}],'messages':[{'role':'user','content':'<｜User｜>'}]",
        "{'name': '<think>{x}'}\n" USER "<｜User｜>" ASSISTANT);
    expect_prompt(
        m, "'messages':[{'role':'assistant','tool_calls':[{'function':{'name':'f','arguments':'{cut'}}]}]",
        "name='arguments' string='true'>{cut<");
}

static void v32_prompts_have_its_format(void **state)
{
    (void)state;
    served_model *m = posing_as(V32_SCRIPT, STAND_INS);
    check_what_both_do(m, "deepseek-v3.2");
    expect_prompt(m, THINKING TOOLS TWO_TURNS,
                  BOS "s\n\nCall <｜DSML｜function_calls> after " OPEN CLOSE
                      ":\n{'name': 'f'}\n{'name': 'é'}\n" USER "a" ASSISTANT CLOSE "b" EOS);
    expect_prompt(m, THINKING ROUND_TRIP,
                  BOS USER "a" ASSISTANT OPEN "r" CLOSE CALLS(
                      "function_calls") "\n\n<function_results>\n<result>two</result>\n<result>one</"
                                        "result>\n</function_results>\n\n" OPEN "$");
    served_model_free(m);
}

static void v4_prompts_have_its_format(void **state)
{
    (void)state;
    served_model *m = posing_as(V4_SCRIPT, STAND_INS);
    check_what_both_do(m, "deepseek-v4");
    expect_prompt(m, THINKING TOOLS ROUND_TRIP,
                  BOS "\n\nCall <｜DSML｜tool_calls> with {JSON}:\n{'name': 'f'}\n{'name': 'é'}\n" USER
                      "a" ASSISTANT OPEN "r" CLOSE CALLS("tool_calls") USER
                  "<tool_result>one</tool_result>\n\n<tool_result>two</tool_result>" ASSISTANT OPEN "$");
    expect_prompt(m, THINKING "'chat_template_kwargs':{'drop_thinking':false}," TWO_TURNS,
                  OPEN "r" CLOSE "b");
    expect_prompt(m, "'messages':[{'role':'tool','content':'a'},{'role':'user','content':'b'}]",
                  BOS USER "<tool_result>a</tool_result>\n\nb" ASSISTANT);
    expect_prompt(m, "'reasoning_effort':'high'", BOS "Ponder." USER);
    expect_prompt(m, "'reasoning_effort':'xhigh'", BOS "Ponder long." USER);
    expect_prompt(m, "'reasoning_effort':'medium'", BOS USER);
    expect_prompt(m, "'reasoning_effort':'max','thinking':false", BOS USER);
    served_model_free(m);
}

static void write_v4_script(const char *folder, const char *source)
{
    char *encoding = xformat("%s/encoding", folder);
    mkdir(encoding, 0700);
    scratch_write(encoding, "encoding_dsv4.py", source, strlen(source));
    free(encoding);
}

static void the_first_v4_has_a_text_for_one_effort(void **state)
{
    write_v4_script(*state, "REASONING_EFFORT_MAX = 'Ponder.'\nTOOLS_TEMPLATE = '{tool_schemas}'");
    served_model *m = posing_as(V4_SCRIPT, *state);
    expect_prompt(m, "'reasoning_effort':'max'", BOS "Ponder." USER);
    expect_prompt(m, "'reasoning_effort':'high'", BOS USER);
    served_model_free(m);
}

static void without_the_script_a_chat_is_told_what_is_missing(void **state)
{
    api_error err;
    served_model *m = posing_as(V32_SCRIPT, *state);
    assert_null(fixture_try_request(m, API_CHAT, "", &err));
    assert_contains(err.text.message, "encoding/encoding_dsv32.py");
    assert_contains(err.text.message, "--chat-template");
    served_model_free(m);
}

static void expect_refusal(const char *folder, const char *source, const char *cause)
{
    error err;
    chat_template *t;
    write_v4_script(folder, source);
    assert_false(deepseek_chat_load(folder, V4_SCRIPT, &t, &err));
    assert_contains(err.message, "encoding_dsv4.py");
    assert_contains(err.message, cause);
}

static void a_script_of_another_shape_ends_start_up(void **state)
{
    expect_refusal(*state, "", "TOOLS_TEMPLATE is missing");
    expect_refusal(*state, "TOOLS_TEMPLATE = make()", "line 1: TOOLS_TEMPLATE");
    expect_refusal(*state, "TOOLS_TEMPLATE = {}", "TOOLS_TEMPLATE is not a string");
    expect_refusal(*state, "TOOLS_TEMPLATE = 'none'", "no {tool_schemas}");
    expect_refusal(*state, "TOOLS_TEMPLATE = '{tool_schemas}{novelty}'", "novelty");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(v32_prompts_have_its_format),
        cmocka_unit_test(v4_prompts_have_its_format),
        scratch_test(the_first_v4_has_a_text_for_one_effort),
        scratch_test(without_the_script_a_chat_is_told_what_is_missing),
        scratch_test(a_script_of_another_shape_ends_start_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
