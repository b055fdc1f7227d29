#include "backend/cpu/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/cores.h"
#include "base/macros.h"

enum {
    MIN_SHARED_NS = 4000, /* a shorter loop costs more to share than to run */
    MIN_CLAIM_NS = 1000,
    PAUSE_US = 10,  /* a waiting thread keeps its core this long, */
    YIELD_US = 200, /* offers it to others until this long, and then sleeps */
    PADDING_BYTES = 128,
};

/* A number that threads can wait on. */
typedef struct {
    _Atomic uint32_t value;
    atomic_int n_sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    char padding[PADDING_BYTES];
} beacon;

typedef struct {
    _Atomic uint64_t unclaimed; /* end << 32 | next: this thread's share, which others may also take from */
    thread_pool *pool;
    pthread_t thread;
    char padding[PADDING_BYTES];
} member;

struct thread_pool {
    member *members;
    int n_threads, n_started;
    atomic_bool stopping;

    /* Read only by a thread that holds a claim, during which the loop cannot end and these cannot change. */
    thread_pool_fn *fn;
    const void *context;

    atomic_int items_per_claim, n_unfinished;
    beacon started, finished; /* each counts loops */
};

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void beacon_init(beacon *b)
{
    pthread_mutex_init(&b->lock, NULL);
    pthread_cond_init(&b->changed, NULL);
}

static void beacon_destroy(beacon *b)
{
    pthread_mutex_destroy(&b->lock);
    pthread_cond_destroy(&b->changed);
}

static void beacon_advance(beacon *b)
{
    b->value++;
    if (b->n_sleepers > 0) {
        pthread_mutex_lock(&b->lock);
        pthread_mutex_unlock(&b->lock);
        pthread_cond_broadcast(&b->changed);
    }
}

static void beacon_wait_past(beacon *b, uint32_t seen)
{
    int64_t start_us = clock_us();
    for (int64_t waited_us = 0; waited_us < YIELD_US; waited_us = clock_us() - start_us) {
        for (int i = 0; i < 16; i++) {
            if (b->value != seen)
                return;
            relax();
        }
        if (waited_us > PAUSE_US)
            sched_yield();
    }
    pthread_mutex_lock(&b->lock);
    b->n_sleepers++;
    while (b->value == seen)
        pthread_cond_wait(&b->changed, &b->lock);
    b->n_sleepers--;
    pthread_mutex_unlock(&b->lock);
}

/* Returns how many items it ran. */
static int drain_share(thread_pool *pool, member *from, int thread)
{
    int n_done = 0;
    for (;;) {
        uint64_t share = from->unclaimed;
        int next = (int)(uint32_t)share, end = (int)(share >> 32), most = pool->items_per_claim;
        int n = MIN(most, end - next);
        if (n <= 0)
            return n_done;
        if (!atomic_compare_exchange_weak(&from->unclaimed, &share, share + n))
            continue;
        for (int item = next; item < next + n; item++)
            pool->fn(pool->context, item, thread);
        n_done += n;
    }
}

static void work(thread_pool *pool, int thread)
{
    int n_done = 0;
    for (int i = 0; i < pool->n_threads; i++)
        n_done += drain_share(pool, &pool->members[(thread + i) % pool->n_threads], thread);
    if (n_done > 0 && atomic_fetch_sub(&pool->n_unfinished, n_done) == n_done)
        beacon_advance(&pool->finished);
}

static void *member_main(void *argument)
{
    member *self = argument;
    thread_pool *pool = self->pool;
    for (;;) {
        uint32_t seen = pool->started.value;
        if (pool->stopping)
            return NULL;
        work(pool, (int)(self - pool->members));
        beacon_wait_past(&pool->started, seen);
    }
}

void thread_pool_run(thread_pool *pool, int n_items, size_t item_ns, thread_pool_fn *fn, const void *context)
{
    if (pool->n_threads == 1 || n_items <= 1 || n_items * item_ns < MIN_SHARED_NS) {
        for (int item = 0; item < n_items; item++)
            fn(context, item, 0);
        return;
    }
    uint32_t seen = pool->finished.value;
    pool->fn = fn;
    pool->context = context;
    atomic_store_explicit(&pool->items_per_claim, (int)CEIL_DIV(MIN_CLAIM_NS, item_ns), memory_order_relaxed);
    atomic_store_explicit(&pool->n_unfinished, n_items, memory_order_relaxed);
    for (uint64_t i = 0, next = 0; i < (uint64_t)pool->n_threads; i++) {
        uint64_t end = CEIL_DIV((i + 1) * n_items, pool->n_threads);
        atomic_store_explicit(&pool->members[i].unclaimed, end << 32 | next, memory_order_release);
        next = end;
    }
    beacon_advance(&pool->started);
    work(pool, 0);
    beacon_wait_past(&pool->finished, seen);
}

/* Returns an errno value. The threads block every signal, which leaves signals to the program's own. */
static int start_members(thread_pool *pool)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = 0;
    while (!failure && pool->n_started < pool->n_threads) {
        member *m = &pool->members[pool->n_started];
        m->pool = pool;
        failure = pthread_create(&m->thread, NULL, member_main, m);
        pool->n_started += !failure;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failure;
}

thread_pool *thread_pool_create(int n_threads, error *err)
{
    CHECK(n_threads >= 1 && n_threads <= MAX_THREADS);
    thread_pool *pool = xcalloc(1, sizeof *pool);
    pool->members = xcalloc(n_threads, sizeof *pool->members);
    pool->n_threads = n_threads;
    pool->n_started = 1;
    beacon_init(&pool->started);
    beacon_init(&pool->finished);
    int failure = start_members(pool);
    if (failure) {
        error_set(err, "cannot start %d threads: %s", n_threads, strerror(failure));
        thread_pool_free(pool);
        return NULL;
    }
    return pool;
}

void thread_pool_free(thread_pool *pool)
{
    if (!pool)
        return;
    pool->stopping = true;
    beacon_advance(&pool->started);
    for (int i = 1; i < pool->n_started; i++)
        pthread_join(pool->members[i].thread, NULL);
    beacon_destroy(&pool->started);
    beacon_destroy(&pool->finished);
    free(pool->members);
    free(pool);
}

int thread_pool_default_size(void)
{
    int cores = cores_available();
    return MIN(cores, MAX_THREADS);
}
