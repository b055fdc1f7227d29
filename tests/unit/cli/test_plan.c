#include "tests/unit/unit.h"

#include "base/random.h"
#include "deploy/baton/cli/plan.h"

static options cluster_of(int n_prefill, int n_decode, const char *device)
{
    return (options){.n_prefill = n_prefill, .n_decode = n_decode, .device = device, .memory_share = -1};
}

static void assert_plan(const options *o, int n_gpus, int index, const char *device, double memory_share)
{
    worker_plan plan = plan_worker(o, &(machine){.n_cores = 8, .n_gpus = n_gpus}, index);
    assert_string_equal(plan.device, device);
    assert_float_equal(plan.memory_share, memory_share, 1e-6);
}

static void workers_are_spread_over_the_gpus(void **state)
{
    (void)state;
    options o = cluster_of(1, 2, "auto");
    assert_plan(&o, 2, 0, "cuda:0", 0.45);
    assert_plan(&o, 2, 1, "cuda:1", 0.9);
    assert_plan(&o, 2, 2, "cuda:0", 0.45);
    assert_plan(&o, 8, 2, "cuda:2", 0.9);
    assert_plan(&o, 1, 2, "auto", 0.3);
}

static void each_rank_takes_a_gpu(void **state)
{
    (void)state;
    options o = cluster_of(1, 1, "auto");
    o.tp = 4, o.prefill_tp = 2;
    assert_plan(&o, 8, 0, "cuda:0", 0.9);
    assert_plan(&o, 8, 1, "cuda:4", 0.9);
    assert_plan(&o, 4, 0, "cuda:0", 0.45);
    assert_plan(&o, 1, 0, "auto", 0.6);
    assert_plan(&o, 1, 1, "auto", 0.3);
}

static void a_named_device_is_shared_by_all(void **state)
{
    (void)state;
    options o = cluster_of(1, 1, "cuda:3");
    assert_plan(&o, 4, 1, "cuda:3", 0.45);
    o.device = "cuda";
    assert_plan(&o, 0, 1, "cuda", 0.45);
    o.device = "cpu";
    assert_plan(&o, 4, 1, "cpu", 0.25);
    o.memory_share = 0.8;
    assert_plan(&o, 4, 1, "cpu", 0.4);
}

static void by_default_it_splits_only_on_a_cpu_or_with_gpus_for_each_worker(void **state)
{
    (void)state;
    static const struct {
        const char *device;
        int n_gpus, n_decode, tp, prefill_tp, wanted;
    } CASES[] = {{"auto", 0, 1, 1, 0, 1}, {"cpu", 1, 4, 2, 0, 1},    {"auto", 1, 1, 1, 0, 0},
                 {"cuda", 2, 1, 1, 0, 1}, {"cuda:1", 8, 1, 1, 0, 0}, {"auto", 2, 2, 1, 0, 0},
                 {"auto", 3, 1, 2, 0, 0}, {"auto", 3, 1, 2, 1, 1},   {"auto", 4, 1, 2, 0, 1}};
    for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) {
        options o = cluster_of(-1, CASES[i].n_decode, CASES[i].device);
        machine m = {.n_gpus = CASES[i].n_gpus};
        o.tp = CASES[i].tp, o.prefill_tp = CASES[i].prefill_tp;
        assert_int_equal(plan_prefill_workers(&o, &m), CASES[i].wanted);
        o.split = SPLIT_NEVER;
        assert_int_equal(plan_prefill_workers(&o, &m), 0);
        o.n_prefill = 3;
        assert_int_equal(plan_prefill_workers(&o, &m), 3);
    }
}

/* One bit for each worker. */
static int sharers(int n_prefill, int n_decode, const char *device, int n_gpus)
{
    options o = cluster_of(n_prefill, n_decode, device);
    int bits = 0;
    for (int i = 0; i < n_prefill + n_decode; i++)
        bits |= plan_worker(&o, &(machine){.n_cores = 8, .n_gpus = n_gpus}, i).shares_gpu << i;
    return bits;
}

static void a_gpu_counts_as_shared_if_kv_may_travel_within_it(void **state)
{
    (void)state;
    assert_int_equal(sharers(1, 1, "cuda", 1), 0x3);
    assert_int_equal(sharers(1, 1, "cuda:1", 0), 0x3);
    assert_int_equal(sharers(1, 1, "cuda", 2), 0);
    assert_int_equal(sharers(3, 1, "auto", 2), 0x5);
    assert_int_equal(sharers(1, 4, "auto", 2), 0x1f);
    assert_int_equal(sharers(0, 2, "cuda", 1), 0x3);
    assert_int_equal(sharers(1, 1, "auto", 0), 0);
}

static int threads(const options *o, int n_cores, int index)
{
    return plan_worker(o, &(machine){.n_cores = n_cores}, index).threads;
}

static void many_cores_are_divided_and_few_are_shared_between_roles(void **state)
{
    (void)state;
    options o = cluster_of(1, 1, "cpu");
    assert_int_equal(threads(&o, 1, 0), 1);
    assert_int_equal(threads(&o, 2, 0), 2);
    assert_int_equal(threads(&o, 6, 0), 4);
    assert_int_equal(threads(&o, 32, 0), 16);
    o = cluster_of(1, 4, "cpu");
    assert_int_equal(threads(&o, 2, 0), 1);
    o.threads = 7;
    assert_int_equal(threads(&o, 2, 4), 7);
}

static void no_gpu_is_given_away_twice(void **state)
{
    (void)state;
    uint64_t seed = 7;
    for (int round = 0; round < 500; round++) {
        int n_prefill = (int)random_below(&seed, 9), n_decode = 1 + (int)random_below(&seed, 8);
        options o = cluster_of(n_prefill, n_decode, "cuda");
        machine m = {.n_cores = 16, .n_gpus = 2 + (int)random_below(&seed, 7)};
        double given[8] = {0};
        for (int i = 0; i < n_prefill + n_decode; i++) {
            worker_plan plan = plan_worker(&o, &m, i);
            given[plan.device[5] - '0'] += plan.memory_share;
            assert_int_equal(plan.role, i < n_decode ? PROGRAM_DECODE : PROGRAM_PREFILL);
        }
        for (int gpu = 0; gpu < 8; gpu++)
            assert_float_equal(given[gpu], (gpu < m.n_gpus && gpu < n_prefill + n_decode ? 0.9 : 0), 1e-6);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(workers_are_spread_over_the_gpus),
        cmocka_unit_test(each_rank_takes_a_gpu),
        cmocka_unit_test(a_named_device_is_shared_by_all),
        cmocka_unit_test(by_default_it_splits_only_on_a_cpu_or_with_gpus_for_each_worker),
        cmocka_unit_test(a_gpu_counts_as_shared_if_kv_may_travel_within_it),
        cmocka_unit_test(many_cores_are_divided_and_few_are_shared_between_roles),
        cmocka_unit_test(no_gpu_is_given_away_twice),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
