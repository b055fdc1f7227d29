#include "base/quota.h"
#include "tests/unit/unit.h"

enum { LIMIT = 1000, N_OWNERS = 4, N_HOLDERS = 101, EACH = 10 };

/* Returns how much the owner got before it was refused. */
static size_t fill(quota *q, uint64_t owner, size_t held[N_HOLDERS])
{
    size_t count = 0;
    while (quota_hold(q, owner, &held[count], EACH))
        count++;
    quota_hold(q, owner, &held[count], 0);
    return count * EACH;
}

static void release(quota *q, uint64_t owner, size_t held[N_HOLDERS])
{
    for (size_t i = 0; i < N_HOLDERS; i++)
        quota_hold(q, owner, &held[i], 0);
}

static void each_owner_leaves_a_fifth_of_what_it_finds_unless_it_has_no_rivals(void **state)
{
    (void)state;
    quota q = {.limit = LIMIT};
    size_t held[N_OWNERS][N_HOLDERS] = {0};
    assert_int_equal(fill(&q, QUOTA_SOLE_OWNER, held[0]), LIMIT);
    release(&q, QUOTA_SOLE_OWNER, held[0]);
    assert_int_equal(fill(&q, 1, held[1]), 800);
    assert_int_equal(fill(&q, 2, held[2]), 160);
    assert_true(quota_hold(&q, 3, held[3], 40));
    assert_false(quota_hold(&q, 3, held[3], 41));
    for (uint64_t owner = 1; owner < N_OWNERS; owner++)
        release(&q, owner, held[owner]);
    assert_int_equal(q.owners.count, 0);
    quota_free(&q);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_owner_leaves_a_fifth_of_what_it_finds_unless_it_has_no_rivals),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
