#include "backend/cpu/thread_pool.h"

#include <stdatomic.h>

#include "tests/kernels/harness.h"

static void memory_is_zeroed_aligned_and_refused_when_short(void **state)
{
    enum { BYTES = 100003 };
    rig *r = rig_start(state, NULL);
    backend *b = r->b;
    const void *zeros = rig_host(r, BYTES, 1);
    tensor noise = tensor_random_f32(r, BYTES, 1);
    for (int round = 0; round < 2; round++) {
        void *device = b->alloc(b, BYTES), *host = b->alloc_host(b, BYTES);
        assert_true(device && host && (uintptr_t)device % 256 == 0 && (uintptr_t)host % 256 == 0);
        assert_memory_equal(rig_download(r, device, BYTES), zeros, BYTES);
        assert_memory_equal(host, zeros, BYTES);
        b->upload(b, device, noise.host, BYTES);
        b->download(b, host, device, BYTES);
        rig_finish(r);
        assert_memory_equal(host, noise.host, BYTES);
        b->release(b, device);
        b->release_host(b, host);
    }
    b->release(b, NULL);
    b->release_host(b, NULL);
    assert_null(b->alloc(b, (size_t)1 << 60));

    size_t free_bytes, total_bytes;
    b->memory(b, &free_bytes, &total_bytes);
    assert_in_range(free_bytes, 1, total_bytes);
}

static void the_numeric_class_ignores_the_thread_count(void **state)
{
    rig *r = rig_start(state, NULL);
    assert_true(strlen(r->b->numeric_class) > 0);
    assert_string_equal(r->b->numeric_class, r->other_threads->numeric_class);
}

static void bad_devices_are_refused_by_name(void **state)
{
    (void)state;
    static const char *const devices[] = {
        "", "gpu", "cuda:", "cuda:-1", "cuda:1x", "cuda:99999999999999999999"};
    error err;
    for (size_t i = 0; i < COUNT_OF(devices); i++) {
        assert_null(backend_open(devices[i], 1, &err));
        assert_contains(err.message, "unknown device");
        assert_contains(err.message, devices[i]);
    }
    assert_null(backend_open("cuda:999", 1, &err));
    assert_null(backend_open_cpu("sse9", 1, &err));
    assert_contains(err.message, "sse9");
    assert_null(backend_open("cpu", MAX_THREADS + 1, &err));
    assert_contains(err.message, "threads");
}

static void auto_takes_a_gpu_only_where_one_opens(void **state)
{
    (void)state;
    error err, ignored;
    backend *gpu = backend_open("cuda", 0, &ignored), *chosen = backend_open("auto", 0, &err);
    assert_ok(chosen, err);
    assert_int_equal(chosen->is_gpu, gpu != NULL);
    chosen->close(chosen);
    if (gpu)
        gpu->close(gpu);
}

static void the_cpu_names_a_size_that_it_has_no_kernel_for(void **state)
{
    (void)state;
    error err;
    backend *b = backend_open_cpu(NULL, 1, &err);
    assert_ok(b, err);
    backend_limits limits = small_model_limits;
    limits.qk_dim = 20;
    assert_false(b->prepare(b, &limits, &err));
    assert_contains(err.message, "key head size of 20");
    b->close(b);
}

enum { POOL_THREADS = 7, MOST_ITEMS = 40, N_LOOPS = 3000 };

typedef struct {
    int runs[MOST_ITEMS];
    atomic_int busy[POOL_THREADS];
} tally;

static void count_run(const void *context, int item, int thread)
{
    tally *t = *(tally *const *)context;
    CHECK(t->busy[thread]++ == 0);
    for (volatile int delay = 0; delay < 300;)
        delay = delay + 1;
    t->runs[item]++;
    t->busy[thread]--;
}

static void a_pool_runs_each_item_once(void **state)
{
    (void)state;
    error err;
    thread_pool *pool = thread_pool_create(POOL_THREADS, &err);
    assert_ok(pool, err);
    uint64_t random = 1;
    for (int loop = 0; loop < N_LOOPS; loop++) {
        tally counted = {0}, *t = &counted;
        int n_items = (int)random_below(&random, MOST_ITEMS + 1);
        thread_pool_run(pool, n_items, random_below(&random, 1500), count_run, &t);
        for (int item = 0; item < MOST_ITEMS; item++)
            assert_int_equal(counted.runs[item], item < n_items);
    }
    thread_pool_free(pool);
}

int main(void)
{
    const struct CMUnitTest on_each[] = {
        cmocka_unit_test(memory_is_zeroed_aligned_and_refused_when_short),
        cmocka_unit_test(the_numeric_class_ignores_the_thread_count),
    };
    const struct CMUnitTest once[] = {
        cmocka_unit_test(bad_devices_are_refused_by_name),
        cmocka_unit_test(auto_takes_a_gpu_only_where_one_opens),
        cmocka_unit_test(the_cpu_names_a_size_that_it_has_no_kernel_for),
        cmocka_unit_test(a_pool_runs_each_item_once),
    };
    return run_kernel_tests(on_each) + cmocka_run_group_tests(once, NULL, NULL);
}
