#include "tests/fuzz/schemas/walk.h"

#include "tests/unit/grammar/support.h"

enum { MAX_DRAWS = 24, N_PROBES = 6 };

static rig *the_rig(void)
{
    static void *state;
    if (!state)
        rig_setup(&state);
    return state;
}

bool build_grammar(const json_t *schema, buf *grammar)
{
    error err = {0};
    grammar_builder *b = grammar_begin(the_rig()->tokenizer);
    bool built = grammar_finish(b, grammar_json_schema(b, schema, schema), grammar, &err);
    CHECK(built ? grammar->length <= GRAMMAR_MAX_BYTES : *err.message);
    return built;
}

/* Closing marks are favoured, so that walks end. */
static int32_t draw(rig *r, const uint32_t *mask)
{
    for (const char *mark = "\"}]"; *mark; mark++)
        if (mask_has(mask, r->byte_tokens[(uint8_t)*mark]) && random_below(&r->random, 2))
            return r->byte_tokens[(uint8_t)*mark];
    if (mask_has(mask, END_TOKEN) && random_below(&r->random, 2))
        return END_TOKEN;
    int32_t first = (int32_t)random_below(&r->random, r->vocab), token = first;
    while (!mask_has(mask, token))
        CHECK((token = (token + 1) % r->vocab) != first);
    return token;
}

static walk_result draw_to_end(rig *r, matcher *m, buf *text)
{
    for (int i = 0; i < MAX_DRAWS; i++) {
        matcher_mask_slot slot;
        matcher_commit(m);
        mask_cache_begin_step(r->masks);
        if (!matcher_mask(m, false, &slot, &(error){0}))
            return matcher_failure(m) ? WALK_CUT : WALK_STUCK;
        const uint32_t *mask = mask_cache_words(r->masks, slot.slot);
        for (int n = 0; n < N_PROBES; n++) {
            int32_t probe = (int32_t)random_below(&r->random, r->vocab);
            CHECK(matcher_accept(m, probe) == mask_has(mask, probe) || matcher_failure(m));
            matcher_rollback(m);
        }
        int32_t token = draw(r, mask);
        CHECK(matcher_accept(m, token) || matcher_failure(m));
        if (token == END_TOKEN)
            return WALK_ENDED;
        text_span bytes = token_index_bytes(r->tokens, token);
        buf_append(text, bytes.data, bytes.length);
    }
    return WALK_CUT;
}

walk_result walk(const buf *grammar, text_span start, buf *text)
{
    /* A pool of its own, so that no input depends on earlier ones. */
    rig r = *the_rig();
    r.masks = mask_cache_create(N_SLOTS, r.vocab);
    r.pool = matcher_pool_create(r.tokens, r.masks);
    r.random = fuzz_hash(start);
    matcher *m = open_bytes(&r, grammar, &(error){0});
    walk_result result = WALK_REFUSED;
    if (m) {
        for (size_t i = 0; i < start.length && matcher_accept(m, r.byte_tokens[(uint8_t)start.data[i]]); i++)
            buf_append_byte(text, start.data[i]);
        result = draw_to_end(&r, m, text);
        matcher_close(m);
    }
    matcher_pool_free(r.pool);
    mask_cache_free(r.masks);
    return result;
}
