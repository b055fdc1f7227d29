#include "base/lull.h"

#include "base/clock.h"
#include "base/macros.h"

bool lull_has_room(const lull_rhythm *r, int64_t now_us)
{
    int64_t past_us = now_us - r->start_us;
    return !r->is_busy && (past_us >= LULL_QUIET_US || past_us + LULL_CALL_US <= r->last_length_us * 3 / 4);
}

void lulls_begin(lulls *l)
{
    pthread_mutex_lock(&l->lock);
    l->rhythm.is_busy = false;
    l->rhythm.start_us = clock_us();
    pthread_mutex_unlock(&l->lock);
    pthread_cond_broadcast(&l->began);
}

void lulls_end(lulls *l)
{
    pthread_mutex_lock(&l->lock);
    l->rhythm.is_busy = true;
    l->rhythm.last_length_us = MIN(clock_us() - l->rhythm.start_us, LULL_QUIET_US);
    pthread_mutex_unlock(&l->lock);
}

void lulls_await(lulls *l)
{
    pthread_mutex_lock(&l->lock);
    const lull_rhythm *r = &l->rhythm;
    int64_t now_us = clock_us(), last_us = now_us + LULL_PATIENCE_US, first_start_us = r->start_us;
    for (; !lull_has_room(r, now_us) && r->start_us == first_start_us && now_us < last_us;
         now_us = clock_us()) {
        int64_t until_us = r->is_busy ? last_us : r->start_us + LULL_QUIET_US;
        struct timespec until = {.tv_sec = until_us / 1000000, .tv_nsec = until_us % 1000000 * 1000};
        pthread_cond_clockwait(&l->began, &l->lock, CLOCK_MONOTONIC, &until);
    }
    pthread_mutex_unlock(&l->lock);
}
