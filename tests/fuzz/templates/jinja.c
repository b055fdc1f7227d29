/* A template, rendered with the variables of the fixtures. Rendering must leave the template as it was. */
#include "router/template/jinja.h"

#include "base/alloc.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_SEEDS_PER_FILE = 250 };

static json_t *variables;

static void run(text_span source)
{
    error err = {0};
    jinja *j = jinja_compile(source.data, source.length, &err);
    buf first = {0}, second = {0};
    if (j && jinja_render(j, variables, NULL, &first, &err)) {
        CHECK(utf8_is_valid(span_of(&first)));
        bool tells_time = memmem(source.data, source.length, "strftime_now", strlen("strftime_now"));
        CHECK(tells_time || (jinja_render(j, variables, NULL, &second, &err) && fuzz_equal(&first, &second)));
    } else {
        CHECK(*err.message && !first.length);
    }
    buf_free(&first);
    buf_free(&second);
    jinja_free(j);
}

static void setup(void)
{
    static const char *const FIXTURES[] = {"errors", "expressions", "features", "chats"};
    variables = json_object();
    for (size_t i = 0; i < COUNT_OF(FIXTURES); i++) {
        char *path = xformat("tests/data/templates/%s.json", FIXTURES[i]);
        json_t *fixture = fuzz_read_json(path), *cases = json_object_get(fixture, "cases");
        json_object_update_missing(variables, json_array_get(json_object_get(fixture, "variables"), 0));
        for (size_t n = 0; n < MIN(json_array_size(cases), MAX_SEEDS_PER_FILE); n++)
            fuzz_seed_text("%s", json_string_value(json_object_get(json_array_get(cases, n), "template")));
        json_decref(fixture);
        free(path);
    }
}

FUZZ_PART('t', setup, run, NULL)
