/* What the router makes of lower tiers and of peers' caches, and what it passes between lenders and
 * borrowers. */
#include "router/cluster/pairs.h"
#include "rpc/rpc.h"
#include "tests/unit/cluster/world.h"
#include "tests/unit/unit.h"

enum { TOPIC = 7, N_PAGES = 20, N_PROMPT = N_PAGES * PAGE_TOKENS + 30 };

/* A page takes 6.4 ms to compute. */
static fake_worker *add(world *w, Wire__Role role)
{
    fake_worker *fake = world_add_worker(w, role);
    fake->status.prefix_cache = true;
    fake->rates.token_ms = 0.1f;
    fake->rates.page_ms = 1;
    wire__tier__init(fake->status.host_cache = &fake->host_cache);
    wire__tier__init(fake->status.disk_cache = &fake->disk_cache);
    return fake;
}

static void hear_reports(world *w)
{
    world_run(w, RPC_HEARTBEAT_MS + 100);
}

static generation_route ask(world *w)
{
    hear_reports(w);
    const fake_client *client = world_ask_about(w, TOPIC, N_PROMPT, N_PROMPT, 1);
    world_run(w, 200);
    assert_true(client->finished);
    return client->route;
}

/* The lender is a prefill worker that is given no prompts. */
typedef struct {
    world *world;
    fake_worker *lender, *borrower;
} pair;

static pair pair_up(placement_policy policy)
{
    world *w = world_create_placing(policy, SPLIT_NEVER, 1);
    fake_worker *lender = add(w, AS_PREFILL);
    return (pair){.world = w, .lender = lender, .borrower = add(w, AS_DECODE)};
}

static void store(fake_worker *fake, int first, int end, int part, cache_tier tier)
{
    hear_reports(fake->world);
    fake_worker_store(fake, TOPIC, first, end, part, tier);
}

static int pages_offered(pair p)
{
    ask(p.world);
    assert_int_equal(p.borrower->offer.lender, p.borrower->offer.n_pages ? p.lender->id : 0);
    return p.borrower->offer.n_pages;
}

static void a_prompt_goes_to_the_tier_that_is_quickest_by_its_measured_rate(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_NEVER, 1);
    fake_worker *fakes[] = {add(w, AS_DECODE), add(w, AS_DECODE), add(w, AS_DECODE)};
    for (int i = 0; i < 3; i++) {
        fakes[i]->rates.page_ms = 100;
        fakes[i]->host_cache.page_ms = 0.5f;
        fakes[i]->disk_cache.page_ms = 20;
    }
    store(fakes[1], 0, N_PAGES, OWN_PAGE, TIER_DISK);
    store(fakes[2], 0, N_PAGES / 4, OWN_PAGE, TIER_POOL);
    assert_int_equal(ask(w).decode, fakes[2]->id);
    for (int i = 0; i < 3; i++)
        fakes[i]->disk_cache.page_ms = 2;
    assert_int_equal(ask(w).decode, fakes[1]->id);
    store(fakes[0], 0, N_PAGES, OWN_PAGE, TIER_HOST);
    assert_int_equal(ask(w).decode, fakes[0]->id);
    store(fakes[2], 0, N_PAGES, OWN_PAGE, TIER_POOL);
    assert_int_equal(ask(w).decode, fakes[2]->id);
    world_finish(w);
}

static void a_worker_whose_disk_hangs_is_offered_a_peers_pages_instead(void **state)
{
    (void)state;
    pair p = pair_up(PLACEMENT_COST);
    p.borrower->disk_cache.page_ms = 0.1f;
    store(p.borrower, 0, N_PAGES, OWN_PAGE, TIER_DISK);
    store(p.lender, 0, N_PAGES, OWN_PAGE, TIER_POOL);
    assert_int_equal(pages_offered(p), 0);
    p.borrower->disk_cache.hung = true;
    assert_int_equal(pages_offered(p), N_PAGES);
    world_finish(p.world);
}

static void every_policy_offers_a_peers_pool_and_host_memory_if_that_is_quicker(void **state)
{
    (void)state;
    for (placement_policy policy = 0; policy < 3; policy++) {
        pair p = pair_up(policy);
        store(p.lender, 0, 5, OWN_PAGE, TIER_POOL);
        store(p.lender, 5, 12, OWN_PAGE, TIER_HOST);
        store(p.lender, 12, N_PAGES, OWN_PAGE, TIER_DISK);
        assert_int_equal(pages_offered(p), 12);
        p.lender->rates.page_ms = p.borrower->rates.page_ms = 7;
        assert_int_equal(pages_offered(p), 0);
        p.lender->rates.page_ms = p.borrower->rates.page_ms = 1;
        store(p.borrower, 0, 12, OWN_PAGE, TIER_HOST);
        assert_int_equal(pages_offered(p), 0);
        world_finish(p.world);
    }
}

static void a_link_that_seemed_slow_only_briefly_or_long_ago_is_tried_again(void **state)
{
    (void)state;
    pair p = pair_up(PLACEMENT_COST);
    store(p.lender, 0, N_PAGES, OWN_PAGE, TIER_POOL);
    p.lender->rates.page_ms = p.borrower->rates.page_ms = 10;
    p.lender->status.transfer_us = p.borrower->status.transfer_us = 50000;
    assert_int_equal(pages_offered(p), N_PAGES);
    p.lender->status.transfer_us = p.borrower->status.transfer_us = 5000000;
    assert_int_equal(pages_offered(p), 0);
    world_run(p.world, 300000);
    assert_int_equal(pages_offered(p), N_PAGES);
    p.lender->status.transferred_bytes = p.borrower->status.transferred_bytes = 1;
    assert_int_equal(pages_offered(p), 0);
    world_finish(p.world);
}

static void a_prefill_worker_is_offered_what_the_decode_worker_has(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_ALWAYS, 1);
    fake_worker *prefill = add(w, AS_PREFILL), *decode = add(w, AS_DECODE);
    store(decode, 0, N_PAGES, OWN_PAGE, TIER_POOL);
    ask(w);
    assert_true(prefill->offer.lender == decode->id && prefill->offer.n_pages == N_PAGES &&
                !decode->offer.lender);
    world_finish(w);
}

static void an_offer_ends_where_the_lender_has_a_whole_snapshot_and_window(void **state)
{
    (void)state;
    pair p = pair_up(PLACEMENT_COST);
    p.lender->status.state_pages = p.borrower->status.state_pages = 2;
    store(p.borrower, 0, N_PAGES, OWN_PAGE, TIER_POOL); /* as after a hand-off */
    store(p.lender, 0, N_PAGES, OWN_PAGE, TIER_POOL);
    store(p.lender, 9, 15, 0, TIER_POOL);
    assert_int_equal(pages_offered(p), 0);
    store(p.lender, 9, 12, 1, TIER_HOST);
    assert_int_equal(pages_offered(p), 12);
    p.lender->status.sliding_parts = p.borrower->status.sliding_parts = 1;
    p.lender->status.sliding_reach = p.borrower->status.sliding_reach = 3;
    store(p.lender, 8, 10, -1, TIER_POOL);
    store(p.lender, 11, 12, -1, TIER_POOL);
    assert_int_equal(pages_offered(p), 0);
    store(p.lender, 7, 8, -1, TIER_POOL);
    assert_int_equal(pages_offered(p), 10);
    world_finish(p.world);
}

static const Wire__ToWorker *last_heard(fake_worker *fake)
{
    world_run(fake->world, 100);
    assert_true(fake->about_loans.count);
    return (const Wire__ToWorker *)fake->about_loans.items[fake->about_loans.count - 1];
}

static void ask_for_loan(pair p)
{
    Wire__Loan loan = WIRE__LOAN__INIT;
    loan.id = 9;
    loan.peer = p.lender->id;
    fake_worker_say(p.borrower, (Wire__ToRouter){.body_case = WIRE__TO_ROUTER__BODY_LOAN, .loan = &loan});
}

static void nothing_is_offered_or_lent_across_numeric_classes(void **state)
{
    (void)state;
    pair p = pair_up(PLACEMENT_COST);
    p.lender->status.numeric_class = "another";
    store(p.lender, 0, N_PAGES, OWN_PAGE, TIER_POOL);
    assert_int_equal(pages_offered(p), 0);
    ask_for_loan(p);
    assert_int_equal(last_heard(p.borrower)->body_case, WIRE__TO_WORKER__BODY_LOAN_REFUSED);
    assert_int_equal(p.lender->about_loans.count, 0);
    world_finish(p.world);
}

static void a_lender_that_failed_is_left_alone_for_a_while_and_its_death_is_told(void **state)
{
    (void)state;
    pair p = pair_up(PLACEMENT_COST);
    store(p.lender, 0, N_PAGES, OWN_PAGE, TIER_POOL);
    ask_for_loan(p);
    assert_int_equal(last_heard(p.lender)->loan->peer, p.borrower->id);
    Wire__LoanEnded ended = WIRE__LOAN_ENDED__INIT;
    ended.lender = p.lender->id;
    ended.failure = "late";
    fake_worker_say(p.borrower,
                    (Wire__ToRouter){.body_case = WIRE__TO_ROUTER__BODY_LOAN_ENDED, .loan_ended = &ended});
    assert_int_equal(pages_offered(p), 0);
    world_run(p.world, PAIR_FIRST_PAUSE_MS);
    assert_int_equal(pages_offered(p), N_PAGES);
    p.lender->dead = true;
    hear_reports(p.world);
    const Wire__LoanRefused *refused = last_heard(p.borrower)->loan_refused;
    assert_true(refused->peer == p.lender->id && !refused->id);
    world_finish(p.world);
}

static void bequeath(fake_worker *fake)
{
    fake->status.state = WIRE__WORKER_STATE__WORKER_DRAINING;
    hear_reports(fake->world);
    Wire__Bequest bequest = WIRE__BEQUEST__INIT;
    digest key = {0};
    bequest.keys = (ProtobufCBinaryData){sizeof key, key.bytes};
    fake_worker_say(fake, (Wire__ToRouter){.body_case = WIRE__TO_ROUTER__BODY_BEQUEST, .bequest = &bequest});
}

static void the_emptiest_worker_of_a_role_inherits_and_nobody_waits_for_an_heir_that_is_gone(void **state)
{
    (void)state;
    world *w = world_create(SPLIT_AUTO, 1);
    fake_worker *old = add(w, AS_DECODE), *full = add(w, AS_DECODE), *fresh = add(w, AS_DECODE),
                *prefill = add(w, AS_PREFILL);
    full->pages.cached = fresh->pages.free = 100;
    prefill->pages.free = 1000;
    bequeath(old);
    assert_int_equal(last_heard(fresh)->bequest->testator, old->id);
    assert_int_equal(old->about_loans.count, 0);
    prefill->dead = true;
    hear_reports(w);
    fresh->dead = true;
    hear_reports(w);
    assert_int_equal(last_heard(old)->body_case, WIRE__TO_WORKER__BODY_BEQUEST);
    bequeath(full);
    assert_int_equal(last_heard(full)->body_case, WIRE__TO_WORKER__BODY_BEQUEST);
    world_finish(w);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_prompt_goes_to_the_tier_that_is_quickest_by_its_measured_rate),
        cmocka_unit_test(a_worker_whose_disk_hangs_is_offered_a_peers_pages_instead),
        cmocka_unit_test(every_policy_offers_a_peers_pool_and_host_memory_if_that_is_quicker),
        cmocka_unit_test(a_link_that_seemed_slow_only_briefly_or_long_ago_is_tried_again),
        cmocka_unit_test(a_prefill_worker_is_offered_what_the_decode_worker_has),
        cmocka_unit_test(an_offer_ends_where_the_lender_has_a_whole_snapshot_and_window),
        cmocka_unit_test(nothing_is_offered_or_lent_across_numeric_classes),
        cmocka_unit_test(a_lender_that_failed_is_left_alone_for_a_while_and_its_death_is_told),
        cmocka_unit_test(the_emptiest_worker_of_a_role_inherits_and_nobody_waits_for_an_heir_that_is_gone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
