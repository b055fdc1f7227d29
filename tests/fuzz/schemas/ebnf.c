/* Sections: a grammar in EBNF or a regular expression, and the start of a reply. No reply may come to a dead
 * end. Left recursion is refused by the worker. */
#include "grammar/grammar.h"
#include "tests/fuzz/schemas/walk.h"

static void run(text_span input)
{
    bool is_regex = fuzz_take_byte(&input) % 2;
    text_span source = fuzz_take_section(&input);
    if (!utf8_is_valid(source))
        return;
    grammar_builder *b = grammar_begin(NULL);
    buf grammar = {0}, text = {0};
    if (grammar_finish(b, (is_regex ? grammar_regex : grammar_ebnf)(b, source.data, source.length), &grammar,
                       &(error){0}))
        CHECK(walk(&grammar, input, &text) != WALK_STUCK);
    buf_free(&text);
    buf_free(&grammar);
}

static void setup(void)
{
    fuzz_seed_text("0root ::= a (`,` a){0,3} # b\na ::= a [+-] | [^x\\]]? `\\u00e9` . | `(` root `)`");
    fuzz_seed_text("1(?i)(?!.*aa)^(a|[^\\d-z]{2,3}?)+\\x41.$");
}

FUZZ_PART('e', setup, run, NULL)
