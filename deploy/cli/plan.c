#include "deploy/cli/plan.h"

#include <stdio.h>

#include "base/macros.h"

/* A CPU's memory is also everything else's. */
#define CPU_MEMORY_SHARE 0.5
#define MIN_MEMORY_SHARE 0.001

enum { FEW_CORES = 4 };

/* The two roles seldom compute at once, and idle threads sleep. So when equal parts would leave a worker only
 * a few cores, it shares with the other role instead of leaving that role's cores idle. */
static int threads_for(int n_cores, int n_workers, int n_in_role)
{
    int equal_part = n_cores / n_workers, shared_part = MIN(n_cores / n_in_role, FEW_CORES);
    return MAX(1, MAX(equal_part, shared_part));
}

worker_plan plan_worker(const options *o, const machine *m, int index)
{
    int n_workers = o->n_decode + o->n_prefill, n_sharing = n_workers, n_decode_sharing = o->n_decode;
    bool is_auto = strcmp(o->device, "auto") == 0, is_decode = index < o->n_decode;
    bool on_cpu = strcmp(o->device, "cpu") == 0 || (is_auto && !m->n_gpus);
    worker_plan plan = {.role = is_decode ? PROGRAM_DECODE : PROGRAM_PREFILL, .threads = o->threads};
    if ((is_auto || strcmp(o->device, "cuda") == 0) && m->n_gpus > 1) {
        int gpu = index % m->n_gpus;
        snprintf(plan.device, sizeof plan.device, "cuda:%d", gpu);
        n_sharing = CEIL_DIV(n_workers - gpu, m->n_gpus);
        n_decode_sharing = gpu < o->n_decode ? CEIL_DIV(o->n_decode - gpu, m->n_gpus) : 0;
    } else {
        /* Unchanged, so that the worker says why it cannot use a GPU. */
        snprintf(plan.device, sizeof plan.device, "%s", o->device);
    }
    plan.shares_gpu = !on_cpu && n_decode_sharing > 0 && n_sharing > 1;
    double in_all = o->memory_share > 0 ? o->memory_share : on_cpu ? CPU_MEMORY_SHARE : DEFAULT_MEMORY_SHARE;
    plan.memory_share = MAX(in_all / n_sharing, MIN_MEMORY_SHARE);
    if (!plan.threads)
        plan.threads = threads_for(m->n_cores, n_workers, is_decode ? o->n_decode : o->n_prefill);
    return plan;
}
