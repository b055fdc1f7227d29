#include <semaphore.h>

#include "base/macros.h"
#include "router/offload.h"
#include "tests/unit/unit.h"

enum { N_SLOW = 20, SMALL_BYTES = 5000, MEDIUM_BYTES = 500 << 10, LARGE_BYTES = 30 << 20 };

typedef struct {
    sem_t *gate; /* NULL for a job that ends at once */
    bool worked, done;
} job;

static void work(void *context)
{
    job *j = context;
    if (j->gate)
        sem_wait(j->gate);
    j->worked = true;
}

static void done(void *context)
{
    ((job *)context)->done = true;
}

static void run_to_its_end(struct event_base *base, offload *pool, size_t n_bytes)
{
    job quick = {0};
    offload_run(pool, 1, n_bytes, work, done, &quick);
    while (!quick.done)
        event_base_loop(base, EVLOOP_ONCE);
    assert_true(quick.worked);
}

static void a_job_passes_any_number_of_larger_ones_and_a_waiting_one_can_be_cancelled(void **state)
{
    (void)state;
    struct event_base *base = event_base_new();
    offload *pool = offload_create(base);
    sem_t gate;
    sem_init(&gate, 0, 0);
    job slow[2 * N_SLOW];
    for (size_t i = 0; i < COUNT_OF(slow); i++) {
        slow[i] = (job){.gate = &gate};
        offload_run(pool, 1, i < N_SLOW ? LARGE_BYTES : MEDIUM_BYTES, work, done, &slow[i]);
        run_to_its_end(base, pool, i < N_SLOW ? MEDIUM_BYTES : SMALL_BYTES);
    }
    assert_false(offload_cancel(pool, &slow[0]));
    assert_true(offload_cancel(pool, &slow[N_SLOW - 1]));
    for (size_t i = 0; i < COUNT_OF(slow); i++)
        sem_post(&gate);
    offload_free(pool);
    for (size_t i = 0; i < COUNT_OF(slow); i++)
        assert_int_equal(slow[i].worked + slow[i].done, i == N_SLOW - 1 ? 0 : 2);
    sem_destroy(&gate);
    event_base_free(base);
}

static void a_tenant_gets_the_next_free_thread_however_many_jobs_another_has_queued(void **state)
{
    (void)state;
    struct event_base *base = event_base_new();
    offload *pool = offload_create(base);
    sem_t gate;
    sem_init(&gate, 0, 0);
    job slow[N_SLOW], quick = {0};
    for (size_t i = 0; i < N_SLOW; i++) {
        slow[i] = (job){.gate = &gate};
        offload_run(pool, 1, SMALL_BYTES, work, done, &slow[i]);
    }
    offload_run(pool, 2, SMALL_BYTES, work, done, &quick);
    sem_post(&gate);
    event_base_loop(base, EVLOOP_ONCE);
    bool had_to_wait = offload_cancel(pool, &quick);
    for (size_t i = 1; i < N_SLOW; i++)
        sem_post(&gate);
    offload_free(pool);
    assert_false(had_to_wait);
    sem_destroy(&gate);
    event_base_free(base);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_job_passes_any_number_of_larger_ones_and_a_waiting_one_can_be_cancelled),
        cmocka_unit_test(a_tenant_gets_the_next_free_thread_however_many_jobs_another_has_queued),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
