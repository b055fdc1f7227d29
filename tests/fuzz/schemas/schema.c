/* Sections: a JSON schema and the start of a reply. A worker must take the grammar, no reply may come to a
 * dead end, and each that ends must be JSON. */
#include "tests/fuzz/schemas/walk.h"

static void run(text_span input)
{
    text_span source = fuzz_take_section(&input);
    json_t *schema = json_loadb(source.data, source.length, JSON_ALLOW_NUL, NULL);
    buf grammar = {0}, text = {0};
    if (schema && build_grammar(schema, &grammar)) {
        walk_result result = walk(&grammar, input, &text);
        CHECK(result == WALK_CUT || result == WALK_ENDED);
        CHECK(result == WALK_CUT || fuzz_is_json(span_of(&text)));
    }
    buf_free(&text);
    buf_free(&grammar);
    json_decref(schema);
}

static void setup(void)
{
    json_t *fixture = fuzz_read_json("tests/data/schemas.json"), *item;
    size_t i;
    json_array_foreach(json_object_get(fixture, "cases"), i, item)
    {
        buf rest = {0};
        buf_format(&rest, CUT "%s", json_string_value(json_array_get(json_object_get(item, "valid"), 0)));
        fuzz_seed_json(json_object_get(item, "schema"), rest.data);
        buf_free(&rest);
    }
    json_decref(fixture);
    fuzz_seed_text(
        "{`type`:`string`,`pattern`:`^(?:a|[^\\\\d-z]{2,3}?)+\\\\u00e9\\\\x41.\\\\S$`,`maxLength`:9}");
    fuzz_seed_text("{`oneOf`:[{`not`:{`pattern`:`(?!a)^b`}},{`if`:{`multipleOf`:0.5},`else`:{`$ref`:`#`}}]}");
    fuzz_seed_text("{`type`:`number`,`exclusiveMinimum`:-1.25,`maximum`:1e3}");
}

FUZZ_PART('s', setup, run, mutate_json)
