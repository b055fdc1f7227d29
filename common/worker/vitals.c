#include "worker/vitals.h"

#include "base/macros.h"

/* Wrongly stuck costs a restart, so both floors are far above a step of the largest model that suits each. */
enum { GPU_LIMIT_MS = 60000, CPU_LIMIT_MS = 600000, TIMES_THE_LONGEST_TURN = 10 };

void vitals_start(vitals *v, int timeout_s, bool is_gpu)
{
    v->limit_is_fixed = timeout_s > 0;
    v->limit_ms = v->limit_is_fixed ? timeout_s * 1000ll : is_gpu ? GPU_LIMIT_MS : CPU_LIMIT_MS;
    v->loaded = true;
}

void vitals_rest(vitals *v, int64_t now_ms)
{
    /* A turn that ran over is no measure of a real one. */
    if (!v->limit_is_fixed && v->deadline_ms && now_ms <= v->deadline_ms)
        v->limit_ms = MAX(v->limit_ms, TIMES_THE_LONGEST_TURN * (now_ms - v->began_ms) / v->n_steps);
    v->deadline_ms = 0;
}

void vitals_work(vitals *v, int64_t now_ms)
{
    vitals_rest(v, now_ms);
    v->began_ms = now_ms;
    v->n_steps = 1;
    v->deadline_ms = now_ms + v->limit_ms;
}

void vitals_extend(vitals *v, int64_t n_steps)
{
    v->n_steps += n_steps;
    v->deadline_ms += n_steps * v->limit_ms;
}

vitals_state vitals_get(const vitals *v, int64_t now_ms)
{
    int64_t deadline_ms = v->deadline_ms;
    if (deadline_ms && now_ms > deadline_ms)
        return VITALS_STUCK;
    if (v->draining)
        return VITALS_DRAINING;
    return !v->loaded ? VITALS_LOADING : v->unaccepted ? VITALS_UNACCEPTED : VITALS_READY;
}
