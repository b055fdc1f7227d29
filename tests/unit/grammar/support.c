#include "tests/unit/grammar/support.h"

#include "base/macros.h"

/* They cross JSON's boundaries, split characters, outgrow the listed lengths or repeat another token. */
static const char *const AWKWARD[] = {"\":",
                                      "\": \"",
                                      "\",",
                                      "\",\n  \"",
                                      "\"}",
                                      "\"]}",
                                      "{\"",
                                      "[{",
                                      "}]",
                                      "},{\"",
                                      "[]",
                                      "{}",
                                      "\"\"",
                                      "null}",
                                      "true",
                                      "false,",
                                      "12",
                                      "0.",
                                      "-1",
                                      "e+",
                                      "\\\"",
                                      "\\n",
                                      "\\u00",
                                      "\\ud83e",
                                      "\\udd8a",
                                      "a\\",
                                      "\n\n",
                                      "\n  ",
                                      "    ",
                                      "北京",
                                      "é\"",
                                      "a\xe5\x8c",
                                      "\x97\"",
                                      "\xf0\x9f",
                                      "\xa6\x8a",
                                      "\xed\xa0",
                                      "\xe0\x80",
                                      "\xf4\x90",
                                      "\xe2\x80",
                                      "\xe2\x80\xa8",
                                      "</",
                                      "a</p",
                                      "p>",
                                      "a",
                                      "red",
                                      "a token of thirty-two characters",
                                      "a token of thirty-three characters",
                                      "a token that is much longer than any of the listed lengths"};

int rig_setup(void **state)
{
    rig *r = *state = xcalloc(1, sizeof *r);
    error err;
    assert_ok(r->tokenizer = tokenizer_load("tests/data/tiny-v3/tokenizer.json", &err), err);
    VEC(text_span) tokens = {0};
    for (int32_t id = 0; id < tokenizer_size(r->tokenizer); id++) {
        text_span text = {0};
        if (!tokenizer_is_special(r->tokenizer, id))
            text.data = tokenizer_bytes(r->tokenizer, id, &text.length);
        if (text.length == 1)
            r->byte_tokens[(uint8_t)*text.data] = id;
        vec_push(&tokens, text);
    }
    for (size_t i = 0; i < COUNT_OF(AWKWARD); i++)
        vec_push(&tokens, (text_span){AWKWARD[i], strlen(AWKWARD[i])});
    r->vocab = (int)tokens.count;
    r->tokens = token_index_create(tokens.items, r->vocab);
    r->masks = mask_cache_create(N_SLOTS, r->vocab);
    r->pool = matcher_pool_create(r->tokens, r->masks);
    vec_free(&tokens);
    return 0;
}

int rig_teardown(void **state)
{
    rig *r = *state;
    matcher_pool_free(r->pool);
    mask_cache_free(r->masks);
    token_index_free(r->tokens);
    tokenizer_free(r->tokenizer);
    free(r);
    return 0;
}

matcher *open_bytes(rig *r, const buf *grammar, error *err)
{
    matcher_spec spec = {grammar->data, grammar->length, {(int32_t[]){END_TOKEN}, 1}, THINK_TOKEN};
    return matcher_open(r->pool, &spec, err);
}

matcher *open_built(rig *r, grammar_builder *b, grammar_node root)
{
    buf grammar = {0};
    error err;
    assert_ok(grammar_finish(b, root, &grammar, &err), err);
    matcher *m = open_bytes(r, &grammar, &err);
    assert_ok(m, err);
    buf_free(&grammar);
    return m;
}

matcher *open_schema(rig *r, const json_t *schema)
{
    grammar_builder *b = grammar_begin(r->tokenizer);
    return open_built(r, b, grammar_json_schema(b, schema, schema));
}

matcher *open_schema_text(rig *r, const char *schema)
{
    json_t *parsed = json_loads(schema, 0, NULL);
    assert_non_null(parsed);
    matcher *m = open_schema(r, parsed);
    json_decref(parsed);
    return m;
}

const uint32_t *next_mask(rig *r, matcher *m)
{
    matcher_mask_slot mask;
    error err;
    mask_cache_begin_step(r->masks);
    assert_ok(matcher_mask(m, false, &mask, &err), err);
    return mask_cache_words(r->masks, mask.slot);
}

bool accepts_bytes(rig *r, matcher *m, const char *text, size_t length)
{
    size_t at = 0;
    while (at < length && matcher_accept(m, r->byte_tokens[(uint8_t)text[at]]))
        at++;
    bool accepted = at == length && matcher_accept(m, END_TOKEN);
    assert_null(matcher_failure(m));
    matcher_rollback(m);
    return accepted;
}

bool accepts(rig *r, matcher *m, const char *text)
{
    return accepts_bytes(r, m, text, strlen(text));
}

static int32_t random_token_at(rig *r, const char *text)
{
    int32_t chosen = -1;
    for (int32_t token = 0, n_found = 0; token < r->vocab; token++) {
        text_span bytes = token_index_bytes(r->tokens, token);
        if (bytes.length && !strncmp(text, bytes.data, bytes.length) && !random_below(&r->random, ++n_found))
            chosen = token;
    }
    return chosen;
}

bool masks_allow(rig *r, matcher *m, const char *text)
{
    int32_t token;
    while (*text && mask_has(next_mask(r, m), token = random_token_at(r, text))) {
        assert_true(matcher_accept(m, token));
        text += token_index_bytes(r->tokens, token).length;
    }
    bool allowed = !*text && mask_has(next_mask(r, m), END_TOKEN);
    matcher_rollback(m);
    return allowed;
}

static void replay(matcher *m, const token_vec *tokens)
{
    matcher_rollback(m);
    for (size_t i = 0; i < tokens->count; i++)
        assert_true(matcher_accept(m, tokens->items[i]));
}

static void check_mask(rig *r, matcher *m, const uint32_t *mask, const token_vec *drawn)
{
    for (int32_t token = 0; token < r->vocab; token++) {
        bool accepted = matcher_accept(m, token);
        if (accepted != mask_has(mask, token))
            fail_msg("token %d is %s but %s the mask", token, accepted ? "accepted" : "refused",
                     accepted ? "not in" : "in");
        if (accepted)
            replay(m, drawn);
    }
}

/* Punctuation and the end are favoured, so that walks get somewhere. */
static int32_t draw(rig *r, const uint32_t *mask)
{
    static const char MARKS[] = "\"\"\"}}]],.\\-{[";
    for (int tries = 0; tries < 5; tries++) {
        char mark = MARKS[random_below(&r->random, sizeof MARKS)];
        int32_t token = mark ? r->byte_tokens[(uint8_t)mark] : END_TOKEN;
        if (mask_has(mask, token) && random_below(&r->random, 3) == 0)
            return token;
    }
    int32_t chosen = -1;
    for (int32_t token = 0, n_found = 0; token < r->vocab; token++)
        if (mask_has(mask, token) && !random_below(&r->random, ++n_found))
            chosen = token;
    return chosen;
}

bool random_walk(rig *r, matcher *m, int max_tokens, bool check, buf *text)
{
    token_vec drawn = {0};
    int32_t token = -1;
    buf_truncate(text, 0);
    while (token != END_TOKEN && (int)drawn.count < max_tokens) {
        const uint32_t *mask = next_mask(r, m);
        if (check)
            check_mask(r, m, mask, &drawn);
        token = draw(r, mask);
        assert_true(matcher_accept(m, token));
        vec_push(&drawn, token);
        text_span bytes = token_index_bytes(r->tokens, token);
        buf_append(text, bytes.data, bytes.length);
    }
    vec_free(&drawn);
    matcher_rollback(m);
    return token == END_TOKEN;
}
