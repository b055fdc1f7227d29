#include "base/macros.h"
#include "base/random.h"
#include "router/admission.h"
#include "tests/unit/unit.h"

static const tenant GREEDY = {.id = 1}, QUIET = {.id = 2}, LIMITED = {.id = 3, .max_requests = 3};

static bool has_room(const admission *a, const tenant *t)
{
    api_error err = {0};
    bool room = admission_has_room(a, t, &err);
    assert_int_equal(err.status, room ? 0 : 429);
    return room;
}

static void grant_all(admission *a)
{
    while (admission_next(a))
        ;
}

static void open_request(admission *a, ticket *k, const tenant *t, int n_choices, int64_t priority)
{
    assert_true(has_room(a, t));
    admission_enter(a, k, t);
    admission_ask(a, k, n_choices, priority);
}

static void a_request_with_more_choices_than_its_key_allows_runs_in_parts(void **state)
{
    (void)state;
    admission *a = admission_create(100);
    ticket k = {0};
    open_request(a, &k, &LIMITED, 10, 0);
    for (int n_left = 10; n_left; n_left--) {
        grant_all(a);
        assert_int_equal(k.n_running, MIN(n_left, 3));
        assert_int_equal(has_room(a, &LIMITED), n_left < 3);
        admission_end_choice(a, &k);
    }
    assert_null(admission_next(a));
    admission_leave(a, &k);
    admission_free(a);
}

static void a_tenant_that_fills_the_router_gives_up_half_to_the_next(void **state)
{
    (void)state;
    admission *a = admission_create(8);
    ticket flood = {0}, other = {0};
    open_request(a, &flood, &GREEDY, 100, 0);
    grant_all(a);
    assert_int_equal(flood.n_running, 8);
    assert_false(has_room(a, &GREEDY));
    open_request(a, &other, &QUIET, 100, 0);
    for (int i = 0; i < 20; i++) {
        grant_all(a);
        assert_int_equal(other.n_running, 4);
        assert_int_equal(flood.n_running, MAX(8 - i, 4));
        admission_end_choice(a, &flood);
    }
    admission_leave(a, &flood);
    grant_all(a);
    assert_int_equal(other.n_running, 8);
    admission_leave(a, &other);
    admission_free(a);
}

static void a_tenants_places_go_to_its_most_urgent_request_and_then_its_oldest(void **state)
{
    (void)state;
    admission *a = admission_create(7);
    ticket old = {0}, young = {0}, urgent = {0};
    open_request(a, &old, &GREEDY, 9, 0);
    open_request(a, &young, &GREEDY, 9, 0);
    open_request(a, &urgent, &GREEDY, 3, -1);
    grant_all(a);
    assert_true(urgent.n_running == 3 && old.n_running == 3 && young.n_running == 1);
    admission_leave(a, &old);
    admission_leave(a, &young);
    admission_leave(a, &urgent);
    admission_free(a);
}

static void under_any_traffic_limits_hold_and_every_request_moves(void **state)
{
    (void)state;
    enum { N_PLACES = 12, N_TENANTS = 6, N_TICKETS = 60 };
    uint64_t random = 1;
    admission *a = admission_create(N_PLACES);
    ticket tickets[N_TICKETS] = {0};
    for (int round = 0; round < 20000; round++) {
        uint32_t i = random_below(&random, N_TICKETS);
        tenant t = {.id = 1 + i % N_TENANTS, .max_requests = i % N_TENANTS};
        ticket *k = &tickets[i];
        if (!k->account && has_room(a, &t))
            open_request(a, k, &t, 1 + (int)random_below(&random, 20), random_below(&random, 3));
        else if (k->account && (!k->n_running || !random_below(&random, 8)))
            admission_leave(a, k);
        else if (k->account)
            admission_end_choice(a, k);
        grant_all(a);
        int held[N_TENANTS] = {0}, total = 0;
        for (int j = 0; j < N_TICKETS; j++) {
            assert_true(tickets[j].n_running || !tickets[j].n_waiting);
            held[j % N_TENANTS] += tickets[j].account ? MAX(tickets[j].n_running, 1) : 0;
        }
        for (int j = 0; j < N_TENANTS; total += held[j++])
            assert_in_range(held[j], 0, j ? j : N_PLACES);
        assert_in_range(total, 0, 2 * N_PLACES);
        assert_true(total >= N_PLACES || !tickets[0].n_waiting);
    }
    for (int j = 0; j < N_TICKETS; j++)
        if (tickets[j].account)
            admission_leave(a, &tickets[j]);
    admission_free(a);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_request_with_more_choices_than_its_key_allows_runs_in_parts),
        cmocka_unit_test(a_tenant_that_fills_the_router_gives_up_half_to_the_next),
        cmocka_unit_test(a_tenants_places_go_to_its_most_urgent_request_and_then_its_oldest),
        cmocka_unit_test(under_any_traffic_limits_hold_and_every_request_moves),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
