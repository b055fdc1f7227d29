/* A finished grammar, as a worker gets it from the network. */
#include "tests/fuzz/schemas/walk.h"

static void run(text_span input)
{
    buf grammar = {0}, text = {0};
    buf_append(&grammar, input.data, input.length);
    walk(&grammar, (text_span){"", 0}, &text);
    buf_free(&text);
    buf_free(&grammar);
}

static void setup(void)
{
    static const char *const SCHEMAS[] = {"{\"enum\":[1,\"a\"]}", "{\"type\":\"string\",\"maxLength\":3}",
                                          "{\"type\":\"array\",\"items\":{\"$ref\":\"#\"},\"maxItems\":2}"};
    for (size_t i = 0; i < COUNT_OF(SCHEMAS); i++) {
        json_t *schema = json_loads(SCHEMAS[i], 0, NULL);
        buf grammar = {0};
        CHECK(build_grammar(schema, &grammar));
        fuzz_seed(&grammar);
        buf_free(&grammar);
        json_decref(schema);
    }
}

FUZZ_PART('g', setup, run, NULL)
