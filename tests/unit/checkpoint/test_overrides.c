#include "checkpoint/overrides.h"
#include "tests/unit/scratch.h"

static void assert_becomes(const char *folder, const char *file, const char *overrides, const char *expected)
{
    error err;
    scratch_write_requoted(folder, "config.json", file);
    char *changes = requoted(overrides), *wanted = requoted(expected);
    json_t *config = config_json_read(folder, changes, &err);
    assert_ok(config, err);
    char *text = json_dumps(config, JSON_COMPACT | JSON_SORT_KEYS);
    assert_string_equal(text, wanted);
    free(text);
    json_decref(config);
    free(wanted);
    free(changes);
}

static void members_are_replaced_and_nested_models_are_merged(void **state)
{
    assert_becomes(*state, "{'a':{'x':1},'text_config':{'b':1,'c':1}}", "{'a':{'y':2},'text_config':{'b':2}}",
                   "{'a':{'y':2},'text_config':{'b':2,'c':1}}");
    assert_becomes(*state, "{'text_config':{'b':1}}", "{'b':2}", "{'b':2,'text_config':{'b':2}}");
}

static void rope_scaling_takes_effect_under_either_name_and_keeps_the_base(void **state)
{
    assert_becomes(*state, "{'rope_scaling':{'factor':2,'mscale':3}}", "{'rope_parameters':{'factor':4}}",
                   "{'rope_parameters':{'factor':4}}");
    assert_becomes(*state, "{'text_config':{'rope_parameters':{'rope_theta':7,'rope_type':'default'}}}",
                   "{'rope_scaling':{'type':'yarn'}}",
                   "{'text_config':{'rope_parameters':{'rope_theta':7,'type':'yarn'}}}");
    assert_becomes(*state, "{'rope_parameters':{'rope_theta':7,'factor':2}}", "{'rope_scaling':null}",
                   "{'rope_parameters':{'rope_theta':7}}");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(members_are_replaced_and_nested_models_are_merged),
        cmocka_unit_test(rope_scaling_takes_effect_under_either_name_and_keeps_the_base),
    };
    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
