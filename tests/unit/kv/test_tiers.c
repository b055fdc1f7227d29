/* A page's contents are one number here, and a prompt is a run of keys. */
#include "base/macros.h"
#include "kv/fetch.h"
#include "kv/page_key.h"
#include "kv/private_key.h"
#include "tests/unit/unit.h"

enum { POOL_PAGES = 16, PROMPT_PAGES = 4, MOST = 256 };

static const fetch_peer NO_PEER;

static struct {
    page_pool *pool;
    tiers *tiers;
    int pages[POOL_PAGES], slots[MOST], files[MOST];
    VEC(tier_order) orders[N_LANES];
    bool disk_hangs, file_hangs, memory_is_short;
    int n_slots, n_loads, n_touches;
    int64_t now_ms, read_ms; /* the latter beyond the usual */
    digest_vec asked;        /* of the peer */
    page_vec targets;
} rig;

static digest key_of(int number)
{
    return (digest){{0, (uint8_t)number}};
}

static void take_order(void *storage, tier_lane lane, const tier_order *order)
{
    (void)storage;
    vec_push(&rig.orders[lane], *order);
}

static bool carry_out(order_kind kind, const order_item *item)
{
    int *file = &rig.files[item->key.bytes[1]];
    assert_true(kind == ORDER_GROW || item->slot < MAX(rig.n_slots, 1));
    switch (kind) {
    case ORDER_GROW:
        return !rig.memory_is_short && (rig.n_slots = item->slot);
    case ORDER_SAVE:
        return (rig.slots[item->slot] = rig.pages[item->page]);
    case ORDER_LOAD:
        rig.n_loads++;
        return (rig.pages[item->page] = rig.slots[item->slot]);
    case ORDER_WRITE:
        return (*file = rig.slots[item->slot]);
    case ORDER_READ:
        return (rig.slots[item->slot] = *file);
    case ORDER_TOUCH:
        rig.n_touches += item->key.bytes[1] == 1;
        return true;
    case ORDER_ERASE:
        *file = 0;
        return true;
    case ORDER_CLEAR:
        memset(rig.files, 0, sizeof rig.files);
        return true;
    default:
        return true;
    }
}

static void settle(void)
{
    for (bool any = true; any;) {
        any = false;
        tiers_tend(rig.tiers, rig.now_ms);
        for (tier_lane lane = 0; lane < (rig.disk_hangs ? LANE_WRITE : N_LANES); lane++) {
            if (!rig.orders[lane].count || (rig.file_hangs && lane == LANE_READ))
                continue;
            tier_order order = rig.orders[lane].items[0];
            vec_remove(&rig.orders[lane], 0);
            order_result result = {.lane = lane,
                                   .busy_ms =
                                       order.n_items + (order.kind == ORDER_READ ? (double)rig.read_ms : 0)};
            while (result.n_done < order.n_items && carry_out(order.kind, &order.items[result.n_done]))
                result.n_done++;
            tiers_on_result(rig.tiers, &result);
            any = true;
        }
    }
}

static void open_rig(int n_host_pages, int n_disk_pages)
{
    memset(&rig, 0, sizeof rig);
    rig.pool = page_pool_create(POOL_PAGES);
    rig.tiers = tiers_create(&(tiers_setup){.pool = rig.pool,
                                            .n_host_pages = n_host_pages,
                                            .n_disk_pages = n_disk_pages,
                                            .n_growth_pages = 4,
                                            .n_copy_pages = 3,
                                            .n_disk_copy_pages = 2,
                                            .order = take_order});
}

static int close_rig(void **state)
{
    (void)state;
    error err;
    assert_false(tiers_use_pool(rig.tiers));
    assert_ok(page_pool_audit(rig.pool, &err), err);
    tiers_free(rig.tiers);
    page_pool_free(rig.pool);
    for (int lane = 0; lane < N_LANES; lane++)
        vec_free(&rig.orders[lane]);
    vec_free(&rig.asked);
    vec_free(&rig.targets);
    return 0;
}

static int first_of(int prompt)
{
    return 1 + prompt * PROMPT_PAGES;
}

static void publish(int prompt)
{
    page_vec pages = {0};
    assert_true(page_pool_extend(rig.pool, &pages, PROMPT_PAGES));
    for (int i = 0; i < PROMPT_PAGES; i++) {
        digest key = key_of(rig.pages[pages.items[i]] = first_of(prompt) + i);
        page_pool_publish(rig.pool, pages.items[i], &key);
    }
    page_pool_release_all(rig.pool, &pages);
    vec_free(&pages);
}

static void compute(int first_prompt, int end_prompt)
{
    for (int prompt = first_prompt; prompt < end_prompt; prompt++) {
        publish(prompt);
        settle();
    }
}

static cache_tier locate(int number)
{
    digest key = key_of(number);
    return tiers_locate(rig.tiers, &key);
}

static fetch *begin(int prompt, const fetch_peer *peer)
{
    digest_vec keys = {0};
    for (int i = 0; i < PROMPT_PAGES; i++)
        vec_push(&keys, key_of(first_of(prompt) + i));
    fetch *f = fetch_begin(rig.tiers, &keys, TIER_DISK, peer);
    vec_free(&keys);
    return f;
}

/* Returns how many of the prompt's pages the pool then has, and checks their contents. */
static int finish(fetch *f, int prompt)
{
    settle();
    assert_true(fetch_is_done(f));
    int n_found = 0;
    for (int number = first_of(prompt); number < first_of(prompt + 1); number++) {
        digest key = key_of(number);
        int32_t page = page_pool_find(rig.pool, &key);
        if (page == NO_PAGE)
            continue;
        assert_int_equal(rig.pages[page], number);
        page_pool_release(rig.pool, page);
        n_found++;
    }
    fetch_end(f);
    settle();
    return n_found;
}

static void evicted_pages_come_back_once_for_all_who_want_them(void **state)
{
    (void)state;
    open_rig(64, 0);
    compute(0, 8);
    assert_int_equal(locate(first_of(0)), TIER_HOST);
    fetch *first = begin(0, &NO_PEER), *cancelled = begin(0, &NO_PEER), *last = begin(0, &NO_PEER);
    assert_false(fetch_is_done(first));
    fetch_end(cancelled);
    assert_int_equal(finish(first, 0) + finish(last, 0), 2 * PROMPT_PAGES);
    assert_int_equal(rig.n_loads, PROMPT_PAGES);
    assert_float_equal(tiers_report(rig.tiers, TIER_HOST).page_ms, 1, 1e-6);
    assert_in_range(rig.n_slots, 8 * PROMPT_PAGES, 48); /* It grew with the need. */
}

static void a_page_that_is_being_saved_is_not_taken(void **state)
{
    (void)state;
    open_rig(64, 0);
    settle();
    publish(0);
    tiers_tend(rig.tiers, 0);
    assert_int_equal(page_pool_available(rig.pool), POOL_PAGES - PROMPT_PAGES);
    assert_int_equal(page_pool_counts(rig.pool).held, 0);
    settle();
    assert_int_equal(page_pool_available(rig.pool), POOL_PAGES);
}

static void host_memory_no_larger_than_the_pool_still_adds_to_it(void **state)
{
    (void)state;
    open_rig(POOL_PAGES, 0);
    compute(0, 20);
    for (int prompt = 14; prompt < 20; prompt++)
        assert_in_range(locate(first_of(prompt)), TIER_POOL, TIER_HOST);
    assert_int_equal(locate(first_of(13)), N_TIERS);
}

static void a_full_tier_loses_a_prompts_tail_before_its_head(void **state)
{
    (void)state;
    open_rig(8 * PROMPT_PAGES + 2, 0);
    compute(0, 9);
    assert_int_equal(locate(first_of(0) + 1), TIER_HOST);
    assert_int_equal(locate(first_of(0) + 2), N_TIERS);
}

static void pages_pass_through_one_slot_to_the_disk_and_back(void **state)
{
    (void)state;
    open_rig(1, MOST);
    compute(0, 8);
    assert_int_equal(locate(first_of(0)), TIER_DISK);
    assert_int_equal(finish(begin(0, &NO_PEER), 0), PROMPT_PAGES);
    rig.files[first_of(2) - 1] = 0;
    assert_int_equal(finish(begin(1, &NO_PEER), 1), PROMPT_PAGES - 1);
    assert_int_equal(locate(first_of(2) - 1), N_TIERS);
}

static void a_prefix_that_never_leaves_the_pool_keeps_its_files(void **state)
{
    (void)state;
    open_rig(2, 4 * PROMPT_PAGES);
    compute(0, 1);
    fetch *holder = begin(0, &NO_PEER);
    for (int prompt = 1; prompt < 12; prompt++) {
        compute(prompt, prompt + 1);
        for (int use = 0; use < 5; use++)
            finish(begin(0, &NO_PEER), 0);
    }
    fetch_end(holder);
    assert_int_equal(rig.n_touches, 11);
    page_pool_clear(rig.pool);
    for (int number = first_of(0); number < first_of(1); number++)
        assert_int_equal(locate(number), TIER_DISK);
}

static void a_hung_disk_is_given_up_and_keeps_neither_the_pool_nor_host_memory(void **state)
{
    (void)state;
    open_rig(32, MOST);
    compute(0, 16);
    rig.disk_hangs = true;
    fetch *f = begin(0, &NO_PEER);
    settle();
    assert_false(fetch_is_done(f));
    rig.now_ms += DISK_PATIENCE_MS + 1;
    assert_int_equal(finish(f, 0), 0);
    assert_int_equal(locate(first_of(1)), N_TIERS);
    compute(16, 40);
    assert_false(tiers_use_pool(rig.tiers) || tiers_are_writing(rig.tiers));
    assert_int_equal(finish(begin(35, &NO_PEER), 35), PROMPT_PAGES);
    rig.disk_hangs = false;
    settle();
    assert_int_equal(finish(begin(1, &NO_PEER), 1), PROMPT_PAGES);
}

static void one_hung_read_is_given_up_while_others_are_answered(void **state)
{
    (void)state;
    open_rig(32, MOST);
    compute(0, 16);
    rig.file_hangs = true;
    fetch *stuck = begin(0, &NO_PEER);
    settle();
    rig.now_ms += DISK_PATIENCE_MS;
    assert_int_equal(finish(begin(1, &NO_PEER), 1), PROMPT_PAGES);
    rig.now_ms++;
    assert_int_equal(finish(stuck, 0), PROMPT_PAGES / 2);
    tier_report report = tiers_report(rig.tiers, TIER_DISK);
    assert_true(report.is_hung && report.n_failures == 1);
    rig.file_hangs = false;
    settle();
    assert_false(tiers_report(rig.tiers, TIER_DISK).is_hung);
}

static void a_rate_is_forgotten_after_a_hang_and_after_a_rest(void **state)
{
    (void)state;
    open_rig(32, MOST);
    compute(0, 16);
    rig.disk_hangs = true;
    fetch *stuck = begin(0, &NO_PEER);
    settle();
    rig.now_ms += rig.read_ms = 20000;
    finish(stuck, 0);
    rig.disk_hangs = false;
    settle();
    assert_true(tiers_report(rig.tiers, TIER_DISK).page_ms == 0);
    for (int prompt = 1; prompt < 3; prompt++) {
        rig.read_ms = prompt == 1 ? 400 : 0;
        rig.now_ms += 61000;
        settle();
        finish(begin(prompt, &NO_PEER), prompt);
    }
    assert_float_equal(tiers_report(rig.tiers, TIER_DISK).page_ms * N_READ_LANES, 1, 1e-6);
}

static void an_order_after_a_long_rest_is_not_taken_for_a_hang(void **state)
{
    (void)state;
    open_rig(32, MOST);
    compute(0, 1);
    rig.now_ms += 60000;
    tiers_flush(rig.tiers);
    settle();
    assert_int_equal(tiers_report(rig.tiers, TIER_DISK).n_failures, 0);
}

static void without_memory_a_fetch_from_the_disk_fails_at_once(void **state)
{
    (void)state;
    open_rig(32, MOST);
    rig.memory_is_short = true;
    for (int number = first_of(0); number < first_of(1); number++) {
        digest key = key_of(rig.files[number] = number);
        tiers_on_disk_change(rig.tiers, &key, true);
    }
    assert_int_equal(finish(begin(0, &NO_PEER), 0), 0);
    rig.memory_is_short = false;
    rig.now_ms += 60000;
    settle();
    assert_int_equal(finish(begin(0, &NO_PEER), 0), PROMPT_PAGES);
}

static void a_withdrawn_key_and_a_flush_reach_every_tier_and_copies_under_way(void **state)
{
    (void)state;
    open_rig(64, MOST);
    compute(0, 8);
    digest bad = key_of(first_of(1));
    page_pool_withdraw(rig.pool, &bad);
    settle();
    assert_true(locate(first_of(1)) == N_TIERS && !rig.files[first_of(1)]);
    publish(8);
    tiers_tend(rig.tiers, 0);
    fetch *f = begin(0, &NO_PEER);
    tiers_flush(rig.tiers);
    assert_int_equal(finish(f, 0), 0);
    for (int number = 1; number < first_of(9); number++)
        assert_true(locate(number) == N_TIERS && !rig.files[number]);
}

static void bring(void *context, const digest *keys, const int32_t *pages, int count)
{
    (void)context;
    vec_append(&rig.asked, keys, count);
    vec_append(&rig.targets, pages, count);
}

static void a_peer_is_asked_for_what_no_tier_has(void **state)
{
    (void)state;
    open_rig(8 * PROMPT_PAGES + 2, 0);
    compute(0, 9);
    fetch *f = begin(0, &(fetch_peer){.bring = bring});
    settle();
    assert_false(fetch_is_done(f));
    assert_int_equal(rig.asked.count, 2);
    rig.pages[rig.targets.items[0]] = first_of(0) + 2;
    fetch_on_arrival(rig.tiers, &rig.asked.items[0], true);
    fetch_on_arrival(rig.tiers, &rig.asked.items[1], false);
    assert_int_equal(finish(f, 0), 3);
}

static void a_private_page_comes_back_from_host_memory_and_goes_nowhere_else(void **state)
{
    (void)state;
    open_rig(64, MOST);
    digest key = private_key_create();
    key.bytes[1] = MOST - 1;
    digest_vec keys = {.items = &key, .count = 1}, offered = {0};
    int32_t page;
    assert_true(page_pool_take(rig.pool, 1, &page));
    rig.pages[page] = MOST - 1;
    page_pool_name(rig.pool, page, &key);
    tiers_keep(rig.tiers, &keys);
    page_pool_release(rig.pool, page);
    compute(0, 5);
    assert_int_equal(tiers_locate(rig.tiers, &key), TIER_HOST);
    fetch *f = fetch_begin(rig.tiers, &keys, TIER_HOST, &NO_PEER);
    settle();
    fetch_end(f);
    settle();
    assert_int_equal(tiers_locate(rig.tiers, &key), TIER_POOL);
    assert_int_equal(rig.files[MOST - 1], 0);
    page_pool_list_most_used(rig.pool, &offered);
    assert_int_equal(offered.count, POOL_PAGES - 1);
    vec_free(&offered);
}

static void events_and_lists_name_the_tier(void **state)
{
    (void)state;
    open_rig(64, MOST);
    short_key_vec events = {0}, keys = {0};
    tiers_record(rig.tiers, &events);
    compute(0, 1);
    tiers_list(rig.tiers, &keys);
    tiers_record(rig.tiers, NULL);
    digest key = key_of(first_of(0));
    int n_named[N_TIERS] = {0};
    assert_true(events.count == 2 * (size_t)PROMPT_PAGES && keys.count == events.count);
    for (size_t i = 0; i < events.count; i++) {
        for (cache_tier tier = 0; tier < N_TIERS; tier++) {
            uint64_t name = page_key_in_tier(page_key_short(&key), tier);
            n_named[tier] += (events.items[i] == page_event(name, true)) + (keys.items[i] == name);
        }
    }
    assert_memory_equal(n_named, ((int[]){0, 2, 2}), sizeof n_named);
    vec_free(&events);
    vec_free(&keys);
}

#define TEST(name) cmocka_unit_test_teardown(name, close_rig)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(evicted_pages_come_back_once_for_all_who_want_them),
        TEST(a_page_that_is_being_saved_is_not_taken),
        TEST(host_memory_no_larger_than_the_pool_still_adds_to_it),
        TEST(a_full_tier_loses_a_prompts_tail_before_its_head),
        TEST(pages_pass_through_one_slot_to_the_disk_and_back),
        TEST(a_prefix_that_never_leaves_the_pool_keeps_its_files),
        TEST(a_hung_disk_is_given_up_and_keeps_neither_the_pool_nor_host_memory),
        TEST(one_hung_read_is_given_up_while_others_are_answered),
        TEST(a_rate_is_forgotten_after_a_hang_and_after_a_rest),
        TEST(an_order_after_a_long_rest_is_not_taken_for_a_hang),
        TEST(without_memory_a_fetch_from_the_disk_fails_at_once),
        TEST(a_withdrawn_key_and_a_flush_reach_every_tier_and_copies_under_way),
        TEST(a_peer_is_asked_for_what_no_tier_has),
        TEST(a_private_page_comes_back_from_host_memory_and_goes_nowhere_else),
        TEST(events_and_lists_name_the_tier),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
