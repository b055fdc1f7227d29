/* How many of MaskBench's schemas compile, and what their grammars make of its valid and invalid instances.
 * Usage: bench_schemas FILE...    The files are in maskbench/data of guidance-ai/jsonschemabench. */
#include <stdio.h>

#include "grammar/grammar.h"
#include "grammar/matcher.h"

enum { END_TOKEN = 256, VOCAB };

typedef struct {
    int n_compiled, n_exact, n_valid, n_valid_refused, n_invalid, n_invalid_accepted, n_too_costly;
} tally;

static bool accepts(matcher *m, const json_t *instance)
{
    char *text = json_dumps(instance, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    const char *at = text;
    while (*at && matcher_accept(m, (uint8_t)*at))
        at++;
    bool accepted = !*at && matcher_accept(m, END_TOKEN);
    matcher_rollback(m);
    free(text);
    return accepted;
}

static void judge(const char *path, matcher *m, const json_t *tests, tally *t)
{
    bool exact = true;
    for (size_t i = 0; i < json_array_size(tests); i++) {
        const json_t *test = json_array_get(tests, i);
        bool valid = json_is_true(json_object_get(test, "valid"));
        bool wrong = accepts(m, json_object_get(test, "data")) != valid;
        *(valid ? &t->n_valid : &t->n_invalid) += 1;
        *(valid ? &t->n_valid_refused : &t->n_invalid_accepted) += wrong;
        t->n_too_costly += matcher_failure(m) != NULL;
        if (wrong)
            printf("%s: instance %zu is %s\n", path, i,
                   matcher_failure(m) ? "too costly"
                   : valid            ? "valid but refused"
                                      : "invalid but accepted");
        exact &= !wrong;
    }
    t->n_exact += exact;
}

static void try_file(const char *path, matcher_pool *pool, tally *t)
{
    error err = {"it holds an integer beyond 64 bits, or is not JSON"};
    buf grammar = {0};
    json_t *file = json_load_file(path, JSON_ALLOW_NUL, NULL), *schema = json_object_get(file, "schema");
    grammar_builder *b = schema ? grammar_begin(NULL) : NULL;
    matcher *m = NULL;
    if (b && grammar_finish(b, grammar_json_schema(b, schema, schema), &grammar, &err))
        m = matcher_open(
            pool, &(matcher_spec){grammar.data, grammar.length, {(int32_t[]){END_TOKEN}, 1}, NO_OPENER},
            &err);
    t->n_compiled += m != NULL;
    if (m)
        judge(path, m, json_object_get(file, "tests"), t);
    else
        printf("%s: %s\n", path, err.message);
    matcher_close(m);
    buf_free(&grammar);
    json_decref(file);
}

int main(int argc, char **argv)
{
    char bytes[END_TOKEN];
    text_span tokens[VOCAB] = {0};
    for (int i = 0; i < END_TOKEN; i++) {
        bytes[i] = (char)i;
        tokens[i] = (text_span){bytes + i, 1};
    }
    token_index *index = token_index_create(tokens, VOCAB);
    matcher_pool *pool = matcher_pool_create(index, NULL);
    tally t = {0};
    for (int i = 1; i < argc; i++)
        try_file(argv[i], pool, &t);
    printf("%d of %d schemas compile, and %d judge all their instances rightly\n", t.n_compiled, argc - 1,
           t.n_exact);
    printf(
        "%d of %d invalid instances are accepted, %d of %d valid ones are refused, and %d are too costly\n",
        t.n_invalid_accepted, t.n_invalid, t.n_valid_refused, t.n_valid, t.n_too_costly);
    matcher_pool_free(pool);
    token_index_free(index);
    return t.n_invalid_accepted > 0;
}
