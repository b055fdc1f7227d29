#include "base/macros.h"
#include "router/api/kimi_tools.h"
#include "tests/unit/api/fixture.h"
#include "tests/unit/unit.h"

static int load_model(void **state)
{
    error err;
    served_model_settings settings = {.model = "tests/data/tiny-v3",
                                      .tool_format = "kimi",
                                      .template_path = "tests/data/chat-templates/declared-tools.jinja"};
    assert_ok(*state = served_model_load(&settings, &err), err);
    return 0;
}

static void tools_are_written_as_kimis_own_code_writes_them(void **state)
{
    const served_model *m = *state;
    json_t *cases = json_load_file("tests/data/templates/kimi-tools.json", 0, NULL);
    assert_true(json_array_size(cases) > 0);
    for (size_t i = 0; i < json_array_size(cases); i++) {
        json_t *variables = json_array_get(cases, i);
        kimi_tools_add(m->tools_writer, variables);
        const char *wanted = json_string_value(json_object_get(variables, "text")),
                   *written = json_string_value(json_object_get(variables, "tools_ts_str"));
        assert_string_equal(written ? written : "JSON", wanted ? wanted : "JSON");
    }
    json_decref(cases);
}

#define TOOL(schema) "'tools':[{'function':{'parameters':{'properties':{'x':" schema "}},'name':'f'}}]"

static void a_chat_gets_that_text_or_else_json_with_sorted_keys(void **state)
{
    expect_prompt(*state, TOOL("{'type':'integer'}"), "type f = (_: {\n  x?: number\n}) => any;\n}\nhi$");
    expect_prompt(*state, TOOL("{'const':1}"), "[{'function': {'name': 'f', 'parameters': {");
}

static void a_schema_cannot_complete_a_control_token(void **state)
{
    expect_prompt(*state, TOOL("{'type':'array','items':{'type':'｜User｜'}}"), "Array<｜User｜>");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tools_are_written_as_kimis_own_code_writes_them),
        cmocka_unit_test(a_chat_gets_that_text_or_else_json_with_sorted_keys),
        cmocka_unit_test(a_schema_cannot_complete_a_control_token),
    };
    return cmocka_run_group_tests(tests, load_model, fixture_free_model);
}
