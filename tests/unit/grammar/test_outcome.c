/* What a matcher allows, and where it gives up, depends on its grammar and its tokens alone. */
#include <regex.h>

#include "base/macros.h"
#include "tests/unit/grammar/support.h"

enum { N_TOKENS = 150 };

/* Counted repeats within each other, over few letters, are what makes patterns ambiguous. */
static void add_pattern(rig *r, int depth, int max_count, buf *out)
{
    static const char *const ATOMS[] = {"a", "a?", "[ab]", "[a-z]", " ?", "[a ]"};
    for (int n_pieces = 1 + (int)random_below(&r->random, 2); n_pieces--;) {
        buf_append_text(out, "(");
        if (depth && random_below(&r->random, 3))
            add_pattern(r, depth - 1, max_count, out);
        else
            buf_append_text(out, ATOMS[random_below(&r->random, COUNT_OF(ATOMS))]);
        int min = (int)random_below(&r->random, 1 + max_count / 2), kind = (int)random_below(&r->random, 4);
        buf_format(out, "){%d,", kind == 0 ? MIN(min, 1) : min);
        if (kind != 1)
            buf_format(out, "%d", min + 1 + (int)random_below(&r->random, max_count));
        buf_append_text(out, "}");
    }
}

/* A rig with a cold pool. */
static rig cold_twin(const rig *r)
{
    rig twin = *r;
    twin.masks = mask_cache_create(N_SLOTS, r->vocab);
    twin.pool = matcher_pool_create(r->tokens, twin.masks);
    return twin;
}

static void free_twin(rig *twin)
{
    matcher_pool_free(twin->pool);
    mask_cache_free(twin->masks);
}

static matcher *open_pattern(rig *r, const char *pattern)
{
    json_t *schema = json_pack("{ss}", "pattern", pattern);
    matcher *m = open_schema(r, schema);
    json_decref(schema);
    return m;
}

typedef struct {
    token_vec tokens;
    uint64_t masks; /* a hash of them all */
    const char *failure;
} outcome;

static int32_t draw_letters(rig *r, const uint32_t *mask, uint64_t *seed)
{
    int32_t token = r->byte_tokens['a'];
    if (!mask_has(mask, token) || !random_below(seed, 64))
        token = (int32_t)random_below(seed, r->vocab);
    while (!mask_has(mask, token))
        token = (token + 1) % r->vocab;
    return token;
}

static void try_drafts(rig *r, matcher *m)
{
    for (int i = 0; i < 2 && matcher_accept(m, r->byte_tokens[(uint8_t) "ab "[random_below(&r->random, 3)]]);
         i++)
        matcher_mask(m, false, &(matcher_mask_slot){0}, &(error){0});
    matcher_rollback(m);
}

/* Replays `start` as a worker does after a failover, without masks, and draws the rest. */
static outcome generate(rig *r, const char *pattern, word_span start, bool drafts, int n_tokens)
{
    outcome out = {0};
    matcher *m = open_pattern(r, pattern);
    for (int i = 0; i < start.count; i++)
        assert_true(matcher_accept(m, start.words[i]));
    vec_append(&out.tokens, start.words, (uint32_t)start.count);
    matcher_mask_slot slot;
    for (int32_t token = -1; (int)out.tokens.count < n_tokens && token != END_TOKEN;) {
        matcher_commit(m);
        mask_cache_begin_step(r->masks);
        if (drafts)
            try_drafts(r, m);
        if (!matcher_mask(m, false, &slot, &(error){0}))
            break;
        const uint32_t *mask = mask_cache_words(r->masks, slot.slot);
        for (int i = 0; i < CEIL_DIV(r->vocab, 32); i++)
            out.masks = random_mix(out.masks + mask[i]);
        if (!matcher_accept(m, token = draw_letters(r, mask, &(uint64_t){random_mix(out.tokens.count)})))
            break;
        vec_push(&out.tokens, token);
    }
    out.failure = matcher_failure(m);
    matcher_close(m);
    return out;
}

static void assert_same(const char *pattern, const outcome *wanted, outcome seen, bool with_masks)
{
    if (seen.tokens.count != wanted->tokens.count || seen.failure != wanted->failure ||
        (with_masks && seen.masks != wanted->masks))
        fail_msg("%s: %zu tokens, and then %zu", pattern, wanted->tokens.count, seen.tokens.count);
    assert_memory_equal(seen.tokens.items, wanted->tokens.items, seen.tokens.count * sizeof(int32_t));
    vec_free(&seen.tokens);
}

/* Returns whether the reply fails. */
static bool check_every_route(rig *r, const char *pattern, int n_tokens)
{
    rig first = cold_twin(r), drafting = cold_twin(r), resumed = cold_twin(r);
    outcome cold = generate(&first, pattern, (word_span){0}, false, n_tokens);
    assert_same(pattern, &cold, generate(&first, pattern, (word_span){0}, false, n_tokens), true);
    assert_same(pattern, &cold, generate(&drafting, pattern, (word_span){0}, true, n_tokens), true);
    word_span start = {cold.tokens.items, (int)cold.tokens.count * 2 / 3};
    assert_same(pattern, &cold, generate(&resumed, pattern, start, false, n_tokens), false);
    vec_free(&cold.tokens);
    free_twin(&first);
    free_twin(&drafting);
    free_twin(&resumed);
    return cold.failure;
}

static void an_outcome_is_the_same_cold_warm_with_drafts_and_replayed(void **state)
{
    enum { N_PATTERNS = 24 };
    rig *r = *state;
    int n_failed = 0;
    buf pattern = {0};
    for (int i = 0; i < N_PATTERNS; i++) {
        r->random = i;
        buf_truncate(&pattern, 0);
        buf_append_text(&pattern, i % 4 == 1 ? "^" : "");
        add_pattern(r, 1 + i % 4, i % 2 ? 12 : 400, &pattern);
        buf_append_text(&pattern, "!$");
        n_failed += check_every_route(r, pattern.data, N_TOKENS);
    }
    assert_in_range(n_failed, 3, N_PATTERNS - 3);
    buf_free(&pattern);
}

static void counted_words_and_long_runs_are_served(void **state)
{
    assert_false(check_every_route(*state, "^(\\w+\\s?){1,200}$", 4 * N_TOKENS));
    assert_false(check_every_route(*state, "[A-Za-z ,.]{1000,}", 8 * N_TOKENS));
}

/* Dropping subsumed stacks must not change which texts match. */
static void counted_repeats_match_what_posix_matches(void **state)
{
    rig *r = *state;
    int n_matches = 0, n_trials = 0;
    buf pattern = {0};
    for (int i = 0; i < 150; i++) {
        buf_truncate(&pattern, 0);
        buf_append_text(&pattern, i % 4 ? "^" : "");
        add_pattern(r, 1, 3, &pattern);
        buf_append_text(&pattern, "$");
        regex_t posix;
        assert_int_equal(regcomp(&posix, pattern.data, REG_EXTENDED | REG_NOSUB), 0);
        matcher *m = open_pattern(r, pattern.data);
        for (int trial = 0; trial < 40; trial++, n_trials++) {
            char text[16] = "", quoted[20];
            for (int n = (int)random_below(&r->random, sizeof text); n--;)
                text[n] = "aaab "[random_below(&r->random, 5)];
            snprintf(quoted, sizeof quoted, "\"%s\"", text);
            bool matches = regexec(&posix, text, 0, NULL, 0) == 0;
            if (accepts(r, m, quoted) != matches)
                fail_msg("%s and %s", pattern.data, quoted);
            n_matches += matches;
        }
        matcher_close(m);
        regfree(&posix);
    }
    assert_in_range(n_matches, n_trials / 10, n_trials * 9 / 10);
    buf_free(&pattern);
}

static void a_costly_matcher_rests_and_a_cheap_one_does_not(void **state)
{
    static const char *const PATTERNS[] = {"^[a-z]*$", "^(a|[b-z]{1,9}(-?){3000}!){1,999}$"};
    rig *r = *state;
    for (int costly = 0; costly < 2; costly++) {
        matcher *m = open_pattern(r, PATTERNS[costly]);
        int n_rests = 0;
        assert_true(matcher_accept(m, r->byte_tokens['"']));
        for (int i = 0; i < 40; i++) {
            mask_cache_begin_step(r->masks);
            matcher_mask(m, false, &(matcher_mask_slot){0}, &(error){0});
            matcher_accept(m, r->byte_tokens['a']);
            while (matcher_rests(m))
                n_rests++;
        }
        assert_int_equal(n_rests > 0, costly);
        matcher_close(m);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_outcome_is_the_same_cold_warm_with_drafts_and_replayed),
        cmocka_unit_test(counted_words_and_long_runs_are_served),
        cmocka_unit_test(counted_repeats_match_what_posix_matches),
        cmocka_unit_test(a_costly_matcher_rests_and_a_cheap_one_does_not),
    };
    return cmocka_run_group_tests(tests, rig_setup, rig_teardown);
}
