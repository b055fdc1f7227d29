#include <sys/stat.h>

#include "base/alloc.h"
#include "router/template/chat_template.h"
#include "tests/unit/scratch.h"

static const char CONFIG[] = "tokenizer_config.json";

static void assert_prompt(const char *folder, const char *override_path, const char *request,
                          const char *wanted)
{
    error err;
    chat_template *t;
    buf out = {0};
    json_t *variables = json_loads(request, 0, NULL);
    assert_ok(chat_template_load(folder, override_path, &t, &err), err);
    assert_non_null(t);
    assert_ok(chat_template_render(t, variables, &out, &err), err);
    assert_string_equal(buf_text(&out), wanted);
    buf_free(&out);
    json_decref(variables);
    chat_template_free(t);
}

static void assert_refused(const char *folder, const char *override_path, const char *cause)
{
    error err;
    chat_template *t;
    assert_false(chat_template_load(folder, override_path, &t, &err));
    assert_contains(err.message, cause);
}

static void a_checkpoint_may_have_no_template(void **state)
{
    error err;
    chat_template *t;
    assert_ok(chat_template_load(*state, NULL, &t, &err), err);
    assert_null(t);
    scratch_write_requoted(*state, CONFIG, "{'chat_template': null}");
    assert_ok(chat_template_load(*state, NULL, &t, &err), err);
    assert_null(t);
}

static void each_source_overrides_the_one_before(void **state)
{
    scratch_write_requoted(*state, "chat_template.json", "{'chat_template': 'processor'}");
    assert_prompt(*state, NULL, "{}", "processor");
    scratch_write_requoted(*state, CONFIG, "{'chat_template': 'config'}");
    assert_prompt(*state, NULL, "{}", "config");
    scratch_write_requoted(*state, "chat_template.jinja", "\xef\xbb\xbfown\r\nfile\r\n");
    assert_prompt(*state, NULL, "{}", "own\nfile");
    scratch_write_requoted(*state, "mine", "override");
    char *path = xformat("%s/mine", (char *)*state);
    assert_prompt(*state, path, "{}", "override");
    free(path);
}

static void tools_select_the_template_named_tool_use(void **state)
{
    scratch_write_requoted(*state, CONFIG,
                           "{'chat_template': [{'name': 'rag', 'template': '{% unused %}'},"
                           "{'name': 'tool_use', 'template': 'tools'}, {'name': 'default', 'template': "
                           "'plain'}]}");
    assert_prompt(*state, NULL, "{\"tools\": null}", "plain");
    assert_prompt(*state, NULL, "{\"tools\": []}", "tools");

    char *folder = xformat("%s/additional_chat_templates", (char *)*state);
    assert_int_equal(mkdir(folder, 0700), 0);
    scratch_write_requoted(folder, "tool_use.jinja", "tools file");
    scratch_write_requoted(*state, "chat_template.jinja", "plain file");
    assert_prompt(*state, NULL, "{}", "plain file");
    assert_prompt(*state, NULL, "{\"tools\": [{}]}", "tools file");
    free(folder);
}

static void special_tokens_become_variables(void **state)
{
    scratch_write_requoted(*state, "chat_template.jinja",
                           "{{ bos_token, eos_token, pad_token, image_token, add_bos_token }}");
    scratch_write_requoted(*state, CONFIG,
                           "{'bos_token': '<s>', 'eos_token': {'content': '</s>'}, 'pad_token': null,"
                           "'add_bos_token': true, 'extra_special_tokens': {'image_token': '<i>'}}");
    assert_prompt(*state, NULL, "{}", "('<s>', '</s>', Undefined, '<i>', Undefined)");
    scratch_write_requoted(*state, "special_tokens_map.json",
                           "{'eos_token': '<e>', 'pad_token': {'content': '<p>'}}");
    assert_prompt(*state, NULL, "{\"bos_token\": \"\"}", "('', '<e>', '<p>', '<i>', Undefined)");
    scratch_write_requoted(*state, CONFIG, "{'eos_token': '</s>', 'added_tokens_decoder': {}}");
    assert_prompt(*state, NULL, "{}", "(Undefined, '</s>', Undefined, Undefined, Undefined)");
}

static void what_transformers_always_passes_is_defined(void **state)
{
    scratch_write_requoted(*state, "chat_template.jinja",
                           "{{ tools }} {{ documents }} {{ add_generation_prompt }}");
    assert_prompt(*state, NULL, "{}", "None None False");
}

static void a_bad_file_is_refused_by_name(void **state)
{
    assert_refused(*state, "no/such.jinja", "cannot open no/such.jinja");
    scratch_write_requoted(*state, CONFIG, "{'chat_template': ");
    assert_refused(*state, NULL, "tokenizer_config.json is not valid JSON");
    scratch_write_requoted(*state, CONFIG, "{'chat_template': [1]}");
    assert_refused(*state, NULL, "tokenizer_config.json: chat_template must be");
    scratch_write_requoted(*state, CONFIG, "{'chat_template': {'rag': 'x'}}");
    assert_refused(*state, NULL, "no chat template is named 'default'");
    scratch_write_requoted(*state, "chat_template.jinja", "");
    assert_refused(*state, NULL, "chat_template.jinja: the chat template is empty");
    scratch_write_requoted(*state, "chat_template.jinja", "\n{% include x %}");
    assert_refused(*state, NULL, "chat_template.jinja: chat template, line 2: the tag 'include'");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(a_checkpoint_may_have_no_template),
        scratch_test(each_source_overrides_the_one_before),
        scratch_test(tools_select_the_template_named_tool_use),
        scratch_test(special_tokens_become_variables),
        scratch_test(what_transformers_always_passes_is_defined),
        scratch_test(a_bad_file_is_refused_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
