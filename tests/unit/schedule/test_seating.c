/* Seating, the roster and chunking, under a role whose sequences hold their prompts' pages and never grow. */
#include "base/macros.h"
#include "base/random.h"
#include "schedule/chunking.h"
#include "schedule/seating.h"
#include "tests/unit/unit.h"

enum { GREEDY = 1, QUIET, THIRD, N_PAGES = 64, SETTLING_MS = 5000, ROUND_MS = 50 };

typedef struct {
    role role;
    seating_rules rules;
    int64_t now_ms;
    uint64_t n_added;
} rig;

static seat_state state_of(const sequence *seq)
{
    return seq->pages.count ? SEAT_COMPUTING : SEAT_WANTED;
}

static bool try_seat(role *r, sequence *seq, int n_spare_pages)
{
    return sequence_admit(seq, r->setup.pool, n_spare_pages);
}

static bool displace(role *r, sequence *seq)
{
    sequence_evict(seq, r->setup.pool);
    r->n_preemptions++;
    return true;
}

static rig open_rig(int n_slots)
{
    return (rig){
        .role.setup.pool = page_pool_create(N_PAGES),
        .rules = {.n_slots = n_slots, .state_of = state_of, .try_seat = try_seat, .displace = displace}};
}

static void retire(rig *r, sequence *seq)
{
    roster_remove(&r->role.requests, seq);
    sequence_destroy(seq, r->role.setup.pool);
    free(seq);
}

static void close_rig(rig *r)
{
    while (r->role.requests.ranked.count)
        retire(r, r->role.requests.ranked.items[0]);
    roster_free(&r->role.requests);
    page_pool_free(r->role.setup.pool);
}

/* Returns the last. */
static sequence *add(rig *r, int count, int n_pages, sequence_standing standing)
{
    sequence *seq = NULL;
    while (count--) {
        seq = xmalloc(sizeof *seq);
        *seq = (sequence){.id = ++r->n_added, .standing = standing, .arrival_ms = r->now_ms};
        for (int i = 0; i < n_pages * PAGE_TOKENS; i++)
            vec_push(&seq->tokens, 0);
        assert_true(roster_add(&r->role.requests, seq, &(error){0}));
    }
    return seq;
}

static void run(rig *r, int64_t duration_ms)
{
    for (int64_t end_ms = r->now_ms + duration_ms; r->now_ms < end_ms; r->now_ms += ROUND_MS)
        seating_admit(&r->role, &r->rules, r->now_ms);
}

static int seated(const rig *r, uint64_t tenant)
{
    int count = 0;
    for (size_t i = 0; i < r->role.requests.ranked.count; i++) {
        const sequence *seq = r->role.requests.ranked.items[i];
        count += seq->standing.tenant == tenant && seq->pages.count;
    }
    return count;
}

static void slots_are_split_evenly_whatever_priority_a_tenant_claims(void **state)
{
    (void)state;
    rig r = open_rig(12);
    add(&r, 40, 1, (sequence_standing){.tenant = GREEDY, .priority = -1000});
    run(&r, SETTLING_MS);
    add(&r, 20, 1, (sequence_standing){.tenant = QUIET});
    run(&r, ROUND_MS);
    assert_int_equal(r.role.n_preemptions, 0); /* A slot might yet have come free. */
    run(&r, SETTLING_MS);
    assert_true(seated(&r, GREEDY) == 6 && seated(&r, QUIET) == 6 && r.role.n_preemptions == 6);
    add(&r, 2, 1, (sequence_standing){.tenant = THIRD});
    run(&r, SETTLING_MS);
    assert_true(seated(&r, GREEDY) == 5 && seated(&r, QUIET) == 5 && seated(&r, THIRD) == 2);
    close_rig(&r);
}

static void pages_are_split_evenly_between_large_and_small_sequences(void **state)
{
    (void)state;
    rig r = open_rig(256);
    add(&r, 20, 8, (sequence_standing){.tenant = GREEDY});
    run(&r, SETTLING_MS);
    add(&r, 40, 2, (sequence_standing){.tenant = QUIET});
    run(&r, SETTLING_MS);
    assert_int_equal(8 * seated(&r, GREEDY), N_PAGES / 2);
    assert_int_equal(2 * seated(&r, QUIET), N_PAGES / 2);
    close_rig(&r);
}

static void a_tenants_only_sequence_gets_in_though_it_is_larger_than_a_share(void **state)
{
    (void)state;
    rig r = open_rig(256);
    add(&r, 100, 2, (sequence_standing){.tenant = GREEDY});
    run(&r, SETTLING_MS);
    add(&r, 1, N_PAGES - 4, (sequence_standing){.tenant = QUIET});
    run(&r, SETTLING_MS);
    assert_true(seated(&r, QUIET) == 1 && seated(&r, GREEDY) == 2);
    close_rig(&r);
}

static void tenants_take_turns_at_a_single_slot(void **state)
{
    (void)state;
    rig r = open_rig(1);
    for (uint64_t tenant = GREEDY; tenant <= THIRD; tenant++)
        add(&r, 5, 1, (sequence_standing){.tenant = tenant});
    for (int turn = 0; turn < 15; turn++) {
        run(&r, SETTLING_MS);
        assert_int_equal(seated(&r, GREEDY + turn % 3), 1);
        retire(&r, r.role.requests.ranked.items[0]);
    }
    assert_int_equal(r.role.n_preemptions, 0);
    close_rig(&r);
}

static void priority_orders_a_tenants_own_and_precedence_outranks_others(void **state)
{
    (void)state;
    rig r = open_rig(4);
    add(&r, 9, 1, (sequence_standing){.tenant = GREEDY});
    run(&r, SETTLING_MS);
    add(&r, 9, 1, (sequence_standing){.tenant = QUIET});
    const sequence *urgent = add(&r, 1, 1, (sequence_standing){.tenant = QUIET, .priority = -1});
    run(&r, SETTLING_MS);
    assert_true(urgent->pages.count && seated(&r, QUIET) == 2);
    add(&r, 9, 1, (sequence_standing){.tenant = THIRD, .precedence = -1});
    run(&r, SETTLING_MS);
    assert_int_equal(seated(&r, THIRD), 4);
    close_rig(&r);
}

static void tenants_go_first_with_their_prompts_about_equally_often(void **state)
{
    (void)state;
    rig r = open_rig(4);
    const sequence *a = add(&r, 1, 1, (sequence_standing){.tenant = GREEDY, .priority = -1000});
    const sequence *b = add(&r, 1, 9, (sequence_standing){.tenant = QUIET});
    int n_first = 0;
    for (int i = 0; i < 1000; i++) {
        run(&r, ROUND_MS);
        n_first += roster_compare_prompts(b, a) < 0;
    }
    assert_in_range(n_first, 400, 600);
    close_rig(&r);
}

static void a_deep_prompt_gets_smaller_chunks_while_replies_wait_for_them(void **state)
{
    (void)state;
    static const int CASES[][3] = {
        {0, 1, 512}, {16000, 1, 512}, {40000, 1, 171}, {1000000, 1, 64}, {1000000, 0, 512}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        sequence prompt = {.n_prompt = 2000000, .n_computed = CASES[i][0]}, *ready = &prompt;
        step s = {0};
        chunking_plan(&s, &(sequence_vec){.items = &ready, .count = 1}, NULL,
                      (chunk_room){.n_tokens = 512, .n_chunks = 4, .weighs_depth = CASES[i][1]});
        assert_int_equal(s.chunks.items[0].n_tokens, CASES[i][2]);
        vec_free(&s.chunks);
    }
}

static void any_mix_settles_so_that_nothing_is_displaced_for_ever(void **state)
{
    (void)state;
    uint64_t n_displaced = 0;
    for (uint64_t seed = 0; seed < 200; seed++) {
        uint64_t random = seed;
        rig r = open_rig(1 + (int)random_below(&random, 24));
        for (int burst = 0; burst < 6; burst++) {
            sequence_standing standing = {.tenant = random_below(&random, 4)};
            standing.precedence = random_below(&random, 8) ? 0 : -1;
            standing.priority = random_below(&random, 3);
            int n_pages = 1 + (int)random_below(&random, burst % 2 ? 4 : N_PAGES);
            add(&r, 1 + (int)random_below(&random, 12), n_pages, standing);
            run(&r, random_below(&random, 1000));
        }
        run(&r, SETTLING_MS);
        uint64_t n_so_far = r.role.n_preemptions;
        run(&r, SETTLING_MS);
        assert_int_equal(r.role.n_preemptions, n_so_far);
        assert_true(page_pool_counts(r.role.setup.pool).held > 0);
        n_displaced += n_so_far;
        close_rig(&r);
    }
    assert_true(n_displaced > 200);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(slots_are_split_evenly_whatever_priority_a_tenant_claims),
        cmocka_unit_test(pages_are_split_evenly_between_large_and_small_sequences),
        cmocka_unit_test(a_tenants_only_sequence_gets_in_though_it_is_larger_than_a_share),
        cmocka_unit_test(tenants_take_turns_at_a_single_slot),
        cmocka_unit_test(priority_orders_a_tenants_own_and_precedence_outranks_others),
        cmocka_unit_test(tenants_go_first_with_their_prompts_about_equally_often),
        cmocka_unit_test(a_deep_prompt_gets_smaller_chunks_while_replies_wait_for_them),
        cmocka_unit_test(any_mix_settles_so_that_nothing_is_displaced_for_ever),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
