/* The simulator against cases that can be worked out by hand, and the policies against each other. */
#include "base/random.h"
#include "deploy/baton/sim/sim.h"
#include "tests/unit/unit.h"

enum { BLOCK = 128 };

static const sim_settings QUEUE = {.n_prefill = 1, .time_scale = 1, .kv_tokens = 4096, .prefill_rate = 1280};
static const sim_settings REAL = {.n_prefill = 1,
                                  .n_decode = 1,
                                  .split = SPLIT_ALWAYS,
                                  .time_scale = 1,
                                  .kv_tokens = 4096,
                                  .chunk_tokens = 256,
                                  .max_batch = 64,
                                  .prefill_rate = 1280,
                                  .step_ms = 10};

/* Prompts of one topic begin alike. */
static void add(trace *t, double arrival_ms, uint64_t topic, int n_blocks, int n_output)
{
    t->block_tokens = BLOCK;
    vec_push(&t->requests, (trace_request){.arrival_ms = arrival_ms,
                                           .n_input = n_blocks * BLOCK,
                                           .n_output = n_output,
                                           .first_id = (int)t->ids.count,
                                           .n_ids = n_blocks});
    for (int i = 0; i < n_blocks; i++)
        vec_push(&t->ids, topic * 1000 + i);
}

static sim_result run(sim_settings settings, const trace *t)
{
    sim_result result;
    assert_true(sim_run(&settings, t, &result, &(error){0}));
    assert_int_equal(result.n_served + result.n_too_long, t->requests.count);
    return result;
}

static void the_queue_model_serves_in_order_and_fills_its_cache_on_arrival(void **state)
{
    (void)state;
    trace t = {0};
    add(&t, 0, 1, 10, 5);  /* 1 s */
    add(&t, 0, 1, 11, 5);  /* 192 tokens more */
    add(&t, 500, 2, 1, 5); /* short, but it waits until 1.15 s */
    add(&t, 600, 3, 33, 5);
    sim_result r = run(QUEUE, &t);
    assert_int_equal(r.n_too_long, 1);
    assert_int_equal(r.n_cached_tokens, 10 * BLOCK - 64);
    assert_float_equal(r.ttft_s.mean, (1 + 1.15 + 0.75) / 3, 1e-6);
    assert_float_equal(r.prefill_busy, 1, 1e-6);
    trace_free(&t);
}

/* Four replies, one on each worker, and then a long prompt on one of those. */
static void a_prompt_on_one_owner_delays_the_streams_of_its_whole_group(void **state)
{
    (void)state;
    trace t = {0};
    for (int topic = 1; topic <= 4; topic++)
        add(&t, 0, topic, 1, 201);
    add(&t, 1000, 5, 10, 1); /* 1 s */
    sim_settings apart = REAL, together = REAL;
    apart.n_prefill = together.n_prefill = 0;
    apart.n_decode = together.dp = 4;
    assert_float_equal(run(apart, &t).tpot_s.mean, 0.010 + 1.0 / 200 / 4, 0.0003);
    assert_float_equal(run(together, &t).tpot_s.mean, 0.010 + 1.0 / 200, 0.0007);
    trace_free(&t);
}

static void a_year_between_requests_takes_no_time_and_evicts_nothing(void **state)
{
    (void)state;
    trace t = {0};
    add(&t, 0, 1, 10, 5);
    add(&t, 3e10, 1, 10, 5);
    sim_result r = run(REAL, &t);
    assert_int_equal(r.n_cached_tokens, 10 * BLOCK - 64);
    assert_float_equal(r.duration_s, 3e7, 1);
    trace_free(&t);
}

static void steps_transfers_and_drafts_take_their_modelled_times(void **state)
{
    (void)state;
    trace t = {0};
    add(&t, 0, 1, 4, 101);
    sim_settings settings = REAL;
    settings.page_ms = 5;
    sim_result r = run(settings, &t);
    /* Two chunks, the second one's four pages, and the head. */
    assert_float_equal(r.ttft_s.mean, 2 * (0.010 + 0.2) + 4 * 0.005 + 0.001, 1e-6);
    assert_float_equal(r.tpot_s.mean, 0.010, 1e-6);
    settings.draft_tokens = 1;
    settings.acceptance = 1;
    assert_float_equal(run(settings, &t).tpot_s.mean, 0.005, 1e-6);
    trace_free(&t);
}

static void the_real_schedulers_let_short_prompts_pass_and_send_only_missing_pages(void **state)
{
    (void)state;
    trace t = {0};
    add(&t, 0, 1, 24, 2);
    add(&t, 100, 2, 1, 2);
    add(&t, 100, 3, 1, 2);
    add(&t, 9000, 1, 25, 2);
    sim_result r = run(REAL, &t);
    assert_true(r.ttft_s.p50 < 0.6 && r.ttft_s.max > 2.4);
    assert_int_equal(r.n_transferred_pages, 48 + 2 + 2 + 3);
    trace_free(&t);
}

static void replies_that_outgrow_the_pool_are_preempted_and_all_end(void **state)
{
    (void)state;
    trace t = {0};
    for (int i = 0; i < 8; i++)
        add(&t, 0, i, 2, 2400);
    sim_result r = run(REAL, &t);
    assert_true(r.n_preemptions > 0);
    assert_int_equal(r.n_output_tokens, 8 * 2400);
    trace_free(&t);
}

/* The pool holds one of the prompts, and 47 of its pages can be shared. */
static void an_evicted_prompt_comes_back_at_the_rate_of_its_tier(void **state)
{
    (void)state;
    trace t = {0};
    for (int i = 0; i < 4; i++)
        add(&t, 10000 * i, 1 + i % 3, 24, 1);
    for (int real = 0; real < 2; real++) {
        sim_settings settings = real ? REAL : QUEUE;
        settings.n_prefill = !real;
        assert_int_equal(run(settings, &t).n_cached_tokens, 0);
        settings.host_page_ms = 2;
        settings.disk_page_ms = 10;
        settings.disk_tokens = 1 << 16;
        sim_result from_disk = run(settings, &t);
        settings.host_tokens = 1 << 16;
        sim_result from_host = run(settings, &t);
        /* A real scheduler computes for up to two steps before the disk first answers. */
        assert_in_range(from_disk.n_loaded_pages, real ? 42 : 47, 47);
        assert_true(from_disk.n_read_pages > 32 && from_host.n_loaded_pages == 47 && !from_host.n_read_pages);
        assert_true(from_disk.n_cached_tokens == 47 * 64 && from_host.n_cached_tokens == 47 * 64);
        double later_s = 4 * (from_disk.ttft_s.mean - from_host.ttft_s.mean);
        assert_float_equal(later_s, (double)from_disk.n_read_pages * 0.010 - 47 * 0.002, real ? 0.27 : 1e-6);
    }
    trace_free(&t);
}

static void workers_that_take_turns_borrow_unless_computing_is_quicker(void **state)
{
    (void)state;
    trace t = {0};
    for (int i = 0; i < 2; i++)
        add(&t, 10000 * i, 1, 24, 1);
    for (int real = 0; real < 2; real++) {
        sim_settings settings = real ? REAL : QUEUE;
        settings.n_prefill = 2;
        settings.placement = PLACEMENT_ROUND_ROBIN;
        settings.page_ms = 5;
        sim_result r = run(settings, &t);
        assert_true(r.n_borrowed_pages == 47 && r.n_cached_tokens == 47 * 64);
        double cold_s = r.ttft_s.max, warm_s = 2 * r.ttft_s.mean - cold_s;
        assert_float_equal(warm_s, 47 * 0.005 + 0.05, real ? 0.02 : 1e-6);
        settings.page_ms = 60;
        assert_int_equal(run(settings, &t).n_borrowed_pages, 0);
    }
    trace_free(&t);
}

static void a_burst_waits_for_pages_that_are_being_borrowed(void **state)
{
    (void)state;
    enum { N_IN_BURST = 8 };
    trace t = {0};
    add(&t, 0, 1, 24, 1);
    for (int i = 0; i < N_IN_BURST; i++)
        add(&t, 10000 + 10 * i, 1, 24, 1);
    sim_settings settings = REAL;
    settings.n_prefill = 2;
    settings.placement = PLACEMENT_ROUND_ROBIN;
    settings.page_ms = 5;
    assert_int_equal(run(settings, &t).n_cached_tokens, N_IN_BURST * 47 * 64);
    trace_free(&t);
}

/* Conversations that grow by a little at most turns and by much at some, at 5 requests a second for each
 * worker. */
static trace chats(uint64_t seed, int n_workers)
{
    trace t = {0};
    int n_blocks[64] = {0};
    uint64_t topics[64] = {0}, n_topics = 0;
    for (int i = 0, arrival_ms = 0; i < 150 * n_workers; i++) {
        uint32_t who = random_below(&seed, 6 * n_workers);
        if (!n_blocks[who] || n_blocks[who] > 24 || random_below(&seed, 5) == 0) {
            topics[who] = ++n_topics;
            n_blocks[who] = 0;
        }
        n_blocks[who] += 1 + (int)random_below(&seed, random_below(&seed, 8) ? 2 : 40);
        arrival_ms += (int)random_below(&seed, 400 / n_workers);
        add(&t, arrival_ms, topics[who], n_blocks[who], 20);
    }
    return t;
}

static void cost_beats_both_baselines_at_several_sizes_when_lengths_vary(void **state)
{
    (void)state;
    for (int n_workers = 2; n_workers <= 8; n_workers *= 2) {
        trace t = chats(n_workers, n_workers);
        for (int real = 0; real < 2; real++) {
            sim_settings settings = REAL;
            settings.n_prefill = n_workers;
            settings.n_decode = real ? n_workers : 0;
            settings.kv_tokens = 32768;
            settings.prefill_rate = 4000;
            sim_result by_cost = run(settings, &t);
            settings.placement = PLACEMENT_PREFIX;
            sim_result by_prefix = run(settings, &t);
            settings.placement = PLACEMENT_ROUND_ROBIN;
            sim_result in_turn = run(settings, &t);
            assert_true(by_cost.ttft_s.mean < by_prefix.ttft_s.mean);
            assert_true(by_prefix.ttft_s.mean < in_turn.ttft_s.mean);
            assert_true(by_cost.n_cached_tokens > 0.9 * by_prefix.n_cached_tokens);
        }
        trace_free(&t);
    }
}

static void a_disk_that_is_slower_than_computing_does_not_mislead_placement(void **state)
{
    (void)state;
    trace t = chats(1, 8);
    sim_settings settings = QUEUE;
    settings.n_prefill = 8;
    settings.prefill_rate = 4000;
    settings.kv_tokens = 8192;
    double without_s = run(settings, &t).ttft_s.mean;
    settings.disk_tokens = 1 << 20;
    settings.disk_page_ms = 100;
    assert_true(run(settings, &t).ttft_s.mean < 1.05 * without_s);
    trace_free(&t);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_queue_model_serves_in_order_and_fills_its_cache_on_arrival),
        cmocka_unit_test(a_prompt_on_one_owner_delays_the_streams_of_its_whole_group),
        cmocka_unit_test(a_year_between_requests_takes_no_time_and_evicts_nothing),
        cmocka_unit_test(steps_transfers_and_drafts_take_their_modelled_times),
        cmocka_unit_test(the_real_schedulers_let_short_prompts_pass_and_send_only_missing_pages),
        cmocka_unit_test(replies_that_outgrow_the_pool_are_preempted_and_all_end),
        cmocka_unit_test(an_evicted_prompt_comes_back_at_the_rate_of_its_tier),
        cmocka_unit_test(workers_that_take_turns_borrow_unless_computing_is_quicker),
        cmocka_unit_test(a_burst_waits_for_pages_that_are_being_borrowed),
        cmocka_unit_test(cost_beats_both_baselines_at_several_sizes_when_lengths_vary),
        cmocka_unit_test(a_disk_that_is_slower_than_computing_does_not_mislead_placement),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
