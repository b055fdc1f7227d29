#include "base/macros.h"
#include "router/index/mirror.h"
#include "router/index/prompt_keys.h"
#include "tests/unit/unit.h"

static void apply(mirror *m, uint64_t first, uint64_t *events, size_t n_events)
{
    Wire__CacheEvents message = WIRE__CACHE_EVENTS__INIT;
    message.first = first;
    message.events = events;
    message.n_events = n_events;
    mirror_on_events(m, &message);
}

static void give_part(mirror *m, uint64_t n_events, uint32_t part, bool last, uint64_t key)
{
    Wire__Snapshot message = WIRE__SNAPSHOT__INIT;
    message.n_events = n_events;
    message.part = part;
    message.last = last;
    message.keys = &key;
    message.n_keys = 1;
    mirror_on_snapshot(m, &message);
}

static void a_key_set_agrees_with_a_table_of_flags(void **state)
{
    (void)state;
    bool present[500] = {0};
    key_set set = {0};
    uint64_t random = 1;
    for (int turn = 0; turn < 50000; turn++) {
        uint32_t key = 1 + random_below(&random, COUNT_OF(present) - 1);
        present[key] = random_below(&random, 10) < (uint32_t)(turn / 5000);
        (present[key] ? key_set_add : key_set_remove)(&set, key);
        size_t count = 0;
        for (uint64_t other = 1; other < COUNT_OF(present) && turn % 100 == 0; other++) {
            assert_int_equal(key_set_has(&set, other), present[other]);
            count += present[other];
        }
        assert_true(turn % 100 || set.count == count);
    }
    key_set_free(&set);
}

static void repeated_events_are_applied_once(void **state)
{
    (void)state;
    mirror m = {0};
    uint64_t events[] = {page_event(3, true), page_event(3, false), page_event(5, true)};
    apply(&m, 0, events, 2);
    apply(&m, 0, events, 1);
    assert_false(key_set_has(&m.stored, 3));
    apply(&m, 1, events + 1, 2);
    assert_true(key_set_has(&m.stored, 5) && mirror_is_exact(&m));
    assert_false(mirror_wants_snapshot(&m, 0));
    mirror_free(&m);
}

static void a_gap_or_a_heartbeat_ahead_asks_for_a_snapshot_but_not_constantly(void **state)
{
    (void)state;
    for (int by_heartbeat = 0; by_heartbeat < 2; by_heartbeat++) {
        mirror m = {0};
        if (by_heartbeat)
            mirror_on_heartbeat(&m, 1);
        else
            apply(&m, 1, &(uint64_t){3}, 1);
        assert_true(mirror_wants_snapshot(&m, 0));
        assert_false(mirror_wants_snapshot(&m, MIRROR_RETRY_MS - 1));
        assert_true(mirror_wants_snapshot(&m, MIRROR_RETRY_MS));
        mirror_free(&m);
    }
}

static void only_a_whole_and_current_snapshot_makes_a_mirror_exact(void **state)
{
    (void)state;
    mirror m = {0};
    apply(&m, 9, &(uint64_t){3}, 1);
    give_part(&m, 10, 0, false, 5);
    give_part(&m, 10, 2, true, 9);
    assert_false(mirror_is_exact(&m));
    give_part(&m, 8, 0, true, 11);
    assert_false(mirror_is_exact(&m));
    for (uint32_t part = 0; part < 3; part++)
        give_part(&m, 10, part, part == 2, 5 + 2 * part);
    assert_true(mirror_is_exact(&m));
    give_part(&m, 8, 0, true, 11);
    assert_true(mirror_is_exact(&m) && m.stored.count == 3 && !key_set_has(&m.stored, 3));
    mirror_free(&m);
}

static void a_match_is_the_run_of_leading_pages_stored_or_guessed(void **state)
{
    (void)state;
    enum { N_KEYS = 70 };
    uint64_t keys[N_KEYS];
    mirror mirrors[N_KEYS + 1] = {0};
    mirror_search searches[N_KEYS + 1];
    for (int i = 0; i < N_KEYS; i++)
        keys[i] = random_mix(i) | 1;
    for (int guessing = 1; guessing >= 0; guessing--) {
        for (int n = 0; n <= N_KEYS; n++) {
            apply(&mirrors[n], 0, keys, n / 2);
            (guessing ? mirror_guess : mirror_withdraw_guess)(&mirrors[n], keys + n / 2, n - n / 2);
            searches[n] = (mirror_search){.mirror = &mirrors[n], .keys = keys, .n_most = N_KEYS};
        }
        mirror_match(searches, COUNT_OF(searches));
        for (int n = 0; n <= N_KEYS; n++)
            assert_int_equal(searches[n].n_held, guessing ? n : n / 2);
    }
    for (int n = 0; n <= N_KEYS; n++)
        mirror_free(&mirrors[n]);
}

static void a_prompt_has_other_keys_under_drafting_another_origin_or_another_salt(void **state)
{
    (void)state;
    int32_t tokens[PAGE_TOKENS + 1] = {0};
    token_vec prompt = {tokens, COUNT_OF(tokens), 0};
    prompt_keys a = {.prompt = &prompt, .salt = "a", .salt_length = 1}, again = a, b = a;
    b.salt = "b";
    sha256 *hash = sha256_create();
    const digest own = {{1}}, other = {{2}};
    uint64_t plain = *prompt_keys_get(&a, hash, false, &own);
    assert_int_not_equal(plain, *prompt_keys_get(&a, hash, true, &own));
    assert_int_not_equal(plain, *prompt_keys_get(&a, hash, false, &other));
    assert_int_not_equal(plain, *prompt_keys_get(&b, hash, false, &own));
    assert_int_equal(plain, *prompt_keys_get(&again, hash, false, &own));
    assert_int_equal(plain, *prompt_keys_get(&a, hash, false, &own));
    sha256_free(hash);
    prompt_keys_clear(&a);
    prompt_keys_clear(&again);
    prompt_keys_clear(&b);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_key_set_agrees_with_a_table_of_flags),
        cmocka_unit_test(repeated_events_are_applied_once),
        cmocka_unit_test(a_gap_or_a_heartbeat_ahead_asks_for_a_snapshot_but_not_constantly),
        cmocka_unit_test(only_a_whole_and_current_snapshot_makes_a_mirror_exact),
        cmocka_unit_test(a_match_is_the_run_of_leading_pages_stored_or_guessed),
        cmocka_unit_test(a_prompt_has_other_keys_under_drafting_another_origin_or_another_salt),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
