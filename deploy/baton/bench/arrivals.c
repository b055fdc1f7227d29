#include "deploy/baton/bench/arrivals.h"

#include <math.h>

#include "base/random.h"

/* Thirty years, so that sums of times cannot overflow. */
#define LATEST_US 1e15

int64_t arrivals_next_us(const arrivals *a)
{
    if (a->n_begun == a->n_total || a->n_begun - a->n_ended == a->max_open)
        return ARRIVAL_NEVER;
    if (a->pace == PACE_RATE)
        return (int64_t)fmin(a->poisson_us, LATEST_US);
    if (a->pace == PACE_TRACE)
        return (int64_t)fmin(a->trace->requests.items[a->n_begun].arrival_ms * 1000 * a->time_scale,
                             LATEST_US);
    /* It takes the place of the conversation that was `max_open` before it in the order of ending. */
    return a->n_begun < a->max_open ? 0 : a->ended_us.items[a->n_begun % a->max_open];
}

int arrivals_begin(arrivals *a)
{
    CHECK(arrivals_next_us(a) != ARRIVAL_NEVER);
    if (a->pace == PACE_RATE)
        a->poisson_us -= log((double)random_unit(random_at(a->seed, a->n_begun))) * 1e6 / a->rate_per_s;
    return a->n_begun++;
}

void arrivals_end(arrivals *a, int64_t now_us)
{
    CHECK(a->n_ended < a->n_begun);
    if (a->pace == PACE_CONCURRENCY) {
        vec_reserve(&a->ended_us, (size_t)a->max_open);
        a->ended_us.items[a->n_ended % a->max_open] = now_us;
    }
    a->n_ended++;
}

void arrivals_free(arrivals *a)
{
    vec_free(&a->ended_us);
}
