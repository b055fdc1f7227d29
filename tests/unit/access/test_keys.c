#include "base/macros.h"
#include "router/access/keys.h"
#include "tests/unit/scratch.h"

#define ONE "sk-secret-1111111111"
#define TWO "sk-secret-2222222222"
#define THREE "c2VjcmV0+/3333333333=="

static key_ring *load(const char *folder, const char *key, const char *text, error *err)
{
    scratch_write(folder, "keys", text, strlen(text));
    char *path = xformat("%s/keys", folder);
    key_ring *ring = key_ring_load(key, path, err);
    free(path);
    return ring;
}

static bool share_pages(const tenant *a, const char *a_salt, const tenant *b, const char *b_salt)
{
    buf first = {0}, second = {0};
    buf_append_text(&first, a_salt);
    buf_append_text(&second, b_salt);
    tenant_confine_salt(a, &first);
    tenant_confine_salt(b, &second);
    bool same = first.length == second.length && !memcmp(buf_text(&first), buf_text(&second), first.length);
    buf_free(&first);
    buf_free(&second);
    return same;
}

static void each_key_has_its_own_salt_unless_they_name_one(void **state)
{
    error err;
    key_ring *ring = load(*state, "flag", ONE " salt=a\n" TWO " salt=a\n" THREE, &err);
    assert_ok(ring, err);
    const tenant *one = key_ring_find(ring, ONE), *two = key_ring_find(ring, TWO);
    const tenant *three = key_ring_find(ring, THREE), *flag = key_ring_find(ring, "flag");
    assert_true(share_pages(one, "", two, "") && share_pages(one, "x", two, "x"));
    assert_false(share_pages(one, "", two, "x") || share_pages(one, "", three, "a"));
    assert_false(share_pages(three, "", flag, ""));
    key_ring *other_router = key_ring_load(THREE, NULL, &err);
    assert_true(share_pages(three, "", key_ring_find(other_router, THREE), ""));
    key_ring_free(other_router);
    key_ring_free(ring);
}

static void a_file_reads_the_same_however_an_editor_saved_it(void **state)
{
    static const char *const FILES[] = {
        ONE " max-requests=3\n" TWO "\n",
        "\xef\xbb\xbf" ONE "\tmax-requests=3 \r\n\r\n" TWO,
        "# Keys\r  " ONE "   max-requests=3 # for Zo\xeb\r" TWO " #\r#" THREE "\r",
    };
    for (size_t i = 0; i < COUNT_OF(FILES); i++) {
        error err;
        key_ring *ring = load(*state, NULL, FILES[i], &err);
        assert_ok(ring, err);
        assert_int_equal(key_ring_find(ring, ONE)->max_requests, 3);
        assert_int_equal(key_ring_find(ring, TWO)->max_requests, 0);
        assert_false(key_ring_find(ring, THREE) || key_ring_find(ring, ONE "1") || key_ring_find(ring, "") ||
                     key_ring_find(ring, NULL));
        key_ring_free(ring);
    }
}

static void the_flags_key_is_an_operators_even_if_the_file_has_it_too(void **state)
{
    error err;
    key_ring *ring = load(*state, ONE, ONE " name=search\n" TWO, &err);
    assert_non_null(ring);
    assert_true(key_ring_find(ring, ONE)->is_operator && !key_ring_find(ring, TWO)->is_operator);
    assert_string_equal(key_ring_find(ring, ONE)->name, "search");
    key_ring_free(ring);
}

static void keys_of_one_name_are_one_tenant_and_only_some_are_operators(void **state)
{
    error err;
    key_ring *ring = load(*state, "flag", ONE " name=search\n" TWO " operator name=search\n" THREE, &err);
    assert_ok(ring, err);
    const tenant *one = key_ring_find(ring, ONE), *two = key_ring_find(ring, TWO);
    const tenant *three = key_ring_find(ring, THREE), *flag = key_ring_find(ring, "flag");
    assert_true(one->id == two->id && one->id != three->id && three->id != flag->id);
    assert_true(!one->is_operator && two->is_operator && !three->is_operator && flag->is_operator);
    assert_string_equal(one->name, "search");
    assert_string_equal(three->name, "key-1fd1d853"); /* as sha256sum gives it */
    assert_string_equal(flag->name, "operator");
    key_ring_free(ring);
}

static void a_priority_counts_against_others_only_as_far_as_it_is_granted(void **state)
{
    static const int64_t ASKED[] = {INT64_MIN, -3, 0, 9, INT64_MAX};
    static const int PLAIN[] = {0, 0, 0, 0, 0}, URGENT[] = {-5, -3, 0, 0, 0}, LAX[] = {7, 7, 7, 7, 7};
    error err;
    key_ring *ring = load(*state, NULL, ONE "\n" TWO " priority=-5\n" THREE " priority=7", &err);
    assert_ok(ring, err);
    for (size_t i = 0; i < COUNT_OF(ASKED); i++) {
        assert_int_equal(tenant_precedence(key_ring_find(ring, ONE), ASKED[i]), PLAIN[i]);
        assert_int_equal(tenant_precedence(key_ring_find(ring, TWO), ASKED[i]), URGENT[i]);
        assert_int_equal(tenant_precedence(key_ring_find(ring, THREE), ASKED[i]), LAX[i]);
    }
    key_ring_free(ring);
}

static void a_bad_line_is_named_and_never_quoted(void **state)
{
    static const char *const CASES[][2] = {
        {"", "holds no key"},
        {"# " ONE, "holds no key"},
        {"secrets\n" ONE, "line 1: a line must start"},
        {"\r\n" ONE ",a,3", "line 2: a line must start"},
        {"\"" ONE "\"", "without quotes"},
        {"BATON_API_KEY=" ONE, "a line must start"},
        {ONE " " TWO, "word 2 must be"},
        {ONE " salt=a salt=b", "word 3 must be"},
        {ONE " salt=", "salt must be"},
        {ONE " operator operator", "word 3 must be"},
        {ONE " operators", "word 2 must be"},
        {ONE " name=a\"b", "name must be"},
        {ONE " name=" ONE, "must not hold the key"},
        {ONE " priority=high", "priority must be"},
        {ONE " max-requests=0", "from 1 to"},
        {ONE " max-requests=1,000", "from 1 to"},
        {ONE "\n\n" ONE, "line 3: the same key is on line 1"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        error err;
        assert_null(load(*state, NULL, CASES[i][0], &err));
        assert_contains(err.message, CASES[i][1]);
        assert_null(strstr(err.message, "secret"));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(each_key_has_its_own_salt_unless_they_name_one),
        scratch_test(a_file_reads_the_same_however_an_editor_saved_it),
        scratch_test(the_flags_key_is_an_operators_even_if_the_file_has_it_too),
        scratch_test(keys_of_one_name_are_one_tenant_and_only_some_are_operators),
        scratch_test(a_priority_counts_against_others_only_as_far_as_it_is_granted),
        scratch_test(a_bad_line_is_named_and_never_quoted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
