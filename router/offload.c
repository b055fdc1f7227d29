#include "router/offload.h"

#include <pthread.h>
#include <semaphore.h>

#include "base/error.h"
#include "base/macros.h"
#include "base/mailbox.h"
#include "base/vec.h"

enum { N_THREADS = 8, STACK_BYTES = 8 << 20 };

/* Smallest first. `n_threads` is for a lane and all larger ones together. */
static const struct {
    size_t max_bytes;
    int n_threads;
} LANES[] = {{64 << 10, N_THREADS}, {1 << 20, 6}, {SIZE_MAX, 2}};

enum { N_LANES = COUNT_OF(LANES) };

typedef struct {
    void (*work)(void *job), (*done)(void *job);
    void *job;
    size_t lane;
    uint64_t tenant;
} task;

struct offload {
    VEC(task) waiting[N_LANES];
    int n_running[N_LANES]; /* of that lane or a larger one */
    VEC(uint64_t) running;  /* the tenant of each job */
    mailbox *started, *finished;
    sem_t n_started; /* one more for each thread when they are to stop */
    pthread_t threads[N_THREADS];
    struct event *completion;
};

static void *serve(void *context)
{
    offload *pool = context;
    for (;;) {
        task t;
        if (sem_wait(&pool->n_started) != 0)
            continue; /* a signal */
        if (!mailbox_take(pool->started, &t))
            return NULL;
        t.work(t.job);
        mailbox_post(pool->finished, &t);
    }
}

static void count_running(offload *pool, size_t lane, int change)
{
    for (size_t i = 0; i <= lane; i++)
        pool->n_running[i] += change;
}

static bool has_room(const offload *pool, size_t lane)
{
    for (size_t i = 0; i <= lane; i++)
        if (pool->n_running[i] >= LANES[i].n_threads)
            return false;
    return true;
}

static size_t count_jobs_of(const offload *pool, uint64_t tenant)
{
    size_t count = 0;
    for (size_t i = 0; i < pool->running.count; i++)
        count += pool->running.items[i] == tenant;
    return count;
}

static void forget_running(offload *pool, uint64_t tenant)
{
    size_t at = 0;
    while (pool->running.items[at] != tenant)
        at++;
    vec_remove(&pool->running, at);
}

static void start_first(offload *pool, size_t lane)
{
    size_t first = 0;
    for (size_t i = 0, fewest = SIZE_MAX; fewest && i < pool->waiting[lane].count; i++) {
        size_t count = count_jobs_of(pool, pool->waiting[lane].items[i].tenant);
        first = count < fewest ? i : first;
        fewest = MIN(count, fewest);
    }
    count_running(pool, lane, 1);
    vec_push(&pool->running, pool->waiting[lane].items[first].tenant);
    mailbox_post(pool->started, &pool->waiting[lane].items[first]);
    vec_remove(&pool->waiting[lane], first);
    sem_post(&pool->n_started);
}

/* Largest first: their share is capped, and a run of small jobs would otherwise keep them out for good. */
static void start_waiting(offload *pool)
{
    for (size_t lane = N_LANES; lane-- > 0;)
        while (pool->waiting[lane].count && has_room(pool, lane))
            start_first(pool, lane);
}

static void complete(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    offload *pool = context;
    for (task t; mailbox_take(pool->finished, &t);) {
        count_running(pool, t.lane, -1);
        forget_running(pool, t.tenant);
        start_waiting(pool);
        t.done(t.job);
    }
}

offload *offload_create(struct event_base *base)
{
    offload *pool = xcalloc(1, sizeof *pool);
    pool->started = mailbox_create(sizeof(task));
    pool->finished = mailbox_create(sizeof(task));
    pool->completion = event_new(base, mailbox_fd(pool->finished), EV_READ | EV_PERSIST, complete, pool);
    CHECK(pool->completion && event_add(pool->completion, NULL) == 0 &&
          sem_init(&pool->n_started, 0, 0) == 0);
    /* Parsing and rendering recurse, and the default stack depends on the shell's limits. */
    pthread_attr_t attributes;
    CHECK(pthread_attr_init(&attributes) == 0 && pthread_attr_setstacksize(&attributes, STACK_BYTES) == 0);
    for (int i = 0; i < N_THREADS; i++)
        CHECK(pthread_create(&pool->threads[i], &attributes, serve, pool) == 0);
    pthread_attr_destroy(&attributes);
    return pool;
}

void offload_free(offload *pool)
{
    if (!pool)
        return;
    for (size_t lane = 0; lane < N_LANES; lane++) {
        while (pool->waiting[lane].count)
            start_first(pool, lane);
        vec_free(&pool->waiting[lane]);
    }
    for (int i = 0; i < N_THREADS; i++)
        sem_post(&pool->n_started);
    for (int i = 0; i < N_THREADS; i++)
        pthread_join(pool->threads[i], NULL);
    complete(-1, EV_READ, pool);
    vec_free(&pool->running);
    event_free(pool->completion);
    sem_destroy(&pool->n_started);
    mailbox_free(pool->started);
    mailbox_free(pool->finished);
    free(pool);
}

void offload_run(offload *pool, uint64_t tenant, size_t n_bytes, void (*work)(void *job),
                 void (*done)(void *job), void *job)
{
    size_t lane = 0;
    while (n_bytes > LANES[lane].max_bytes)
        lane++;
    vec_push(&pool->waiting[lane],
             (task){.work = work, .done = done, .job = job, .lane = lane, .tenant = tenant});
    start_waiting(pool);
}

bool offload_cancel(offload *pool, const void *job)
{
    for (size_t lane = 0; lane < N_LANES; lane++) {
        for (size_t i = 0; i < pool->waiting[lane].count; i++) {
            if (pool->waiting[lane].items[i].job == job) {
                vec_remove(&pool->waiting[lane], i);
                return true;
            }
        }
    }
    return false;
}
