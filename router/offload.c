#include "router/offload.h"

#include <pthread.h>
#include <semaphore.h>

#include "base/alloc.h"
#include "base/error.h"
#include "base/mailbox.h"

enum { N_THREADS = 4, STACK_BYTES = 8 << 20 };

typedef struct {
    void (*work)(void *job), (*done)(void *job);
    void *job;
} task;

struct offload {
    mailbox *queued, *finished;
    sem_t n_queued; /* one more for each thread when they are to stop */
    pthread_t threads[N_THREADS];
    struct event *completion;
};

static void *serve(void *context)
{
    offload *pool = context;
    for (;;) {
        task t;
        if (sem_wait(&pool->n_queued) != 0)
            continue; /* a signal */
        if (!mailbox_take(pool->queued, &t))
            return NULL;
        t.work(t.job);
        mailbox_post(pool->finished, &t);
    }
}

static void complete(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    offload *pool = context;
    for (task t; mailbox_take(pool->finished, &t);)
        t.done(t.job);
}

offload *offload_create(struct event_base *base)
{
    offload *pool = xcalloc(1, sizeof *pool);
    pool->queued = mailbox_create(sizeof(task));
    pool->finished = mailbox_create(sizeof(task));
    pool->completion = event_new(base, mailbox_fd(pool->finished), EV_READ | EV_PERSIST, complete, pool);
    CHECK(pool->completion && event_add(pool->completion, NULL) == 0 && sem_init(&pool->n_queued, 0, 0) == 0);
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
    for (int i = 0; i < N_THREADS; i++)
        sem_post(&pool->n_queued);
    for (int i = 0; i < N_THREADS; i++)
        pthread_join(pool->threads[i], NULL);
    complete(-1, EV_READ, pool);
    event_free(pool->completion);
    sem_destroy(&pool->n_queued);
    mailbox_free(pool->queued);
    mailbox_free(pool->finished);
    free(pool);
}

void offload_run(offload *pool, void (*work)(void *job), void (*done)(void *job), void *job)
{
    mailbox_post(pool->queued, &(task){work, done, job});
    sem_post(&pool->n_queued);
}
