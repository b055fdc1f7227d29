#include "deploy/baton/cli/plan.h"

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

static int tp_of(const options *o, int index)
{
    return MAX(1, index >= o->n_decode && o->prefill_tp ? o->prefill_tp : o->tp);
}

static int dp_of(const options *o, int index)
{
    return MAX(1, index >= o->n_decode && o->prefill_dp ? o->prefill_dp : o->dp);
}

static int ranks_of(const options *o, int index)
{
    return tp_of(o, index) * dp_of(o, index);
}

typedef struct {
    const options *flags;
    int n_devices;
    bool spreads; /* each worker's ranks go on from where the last one's ended; else all start alike */
} seating;

static int first_device(const seating *s, int index)
{
    int n_before = 0;
    for (int i = 0; i < index && s->spreads; i++)
        n_before += ranks_of(s->flags, i);
    return n_before % s->n_devices;
}

/* The ranks of workers `first` up to `end` that sit on a device. */
static int count_seated(const seating *s, int first, int end, int device)
{
    int count = 0;
    for (int index = first; index < end; index++)
        for (int rank = 0; rank < ranks_of(s->flags, index); rank++)
            count += (first_device(s, index) + rank) % s->n_devices == device;
    return count;
}

static bool is_on_cpu(const options *o, const machine *m)
{
    return strcmp(o->device, "cpu") == 0 || (strcmp(o->device, "auto") == 0 && !m->n_gpus);
}

bool plan_spreads(const options *o)
{
    return strcmp(o->device, "auto") == 0 || strcmp(o->device, "cuda") == 0;
}

int plan_prefill_workers(const options *o, const machine *m)
{
    if (o->n_prefill >= 0)
        return o->n_prefill;
    int n_ranks = o->n_decode * ranks_of(o, 0) + ranks_of(o, o->n_decode);
    return o->split != SPLIT_NEVER && (is_on_cpu(o, m) || (plan_spreads(o) && n_ranks <= m->n_gpus));
}

worker_plan plan_worker(const options *o, const machine *m, int index)
{
    int n_workers = o->n_decode + o->n_prefill;
    bool on_cpu = is_on_cpu(o, m), is_decode = index < o->n_decode;
    seating s = {o, on_cpu ? 1 : MAX(1, m->n_gpus), plan_spreads(o) && m->n_gpus > 1};
    worker_plan plan = {.role = is_decode ? PROGRAM_DECODE : PROGRAM_PREFILL,
                        .tp = tp_of(o, index),
                        .dp = dp_of(o, index),
                        .threads = o->threads};
    if (s.spreads)
        snprintf(plan.device, sizeof plan.device, "cuda:%d", first_device(&s, index));
    else /* Unchanged, so that the worker says why it cannot use a GPU. */
        snprintf(plan.device, sizeof plan.device, "%s", o->device);

    double part = 1;
    for (int device = 0; device < s.n_devices; device++) {
        int n_own = count_seated(&s, index, index + 1, device),
            n_all = count_seated(&s, 0, n_workers, device);
        if (!n_own)
            continue;
        part = MIN(part, (double)n_own / n_all);
        plan.shares_gpu |= !on_cpu && n_all > n_own && count_seated(&s, 0, o->n_decode, device) > 0;
    }
    double in_all = o->memory_share > 0 ? o->memory_share : on_cpu ? CPU_MEMORY_SHARE : DEFAULT_MEMORY_SHARE;
    plan.memory_share = MAX(in_all * part, MIN_MEMORY_SHARE);
    if (!plan.threads)
        plan.threads = threads_for(m->n_cores, n_workers, is_decode ? o->n_decode : o->n_prefill);
    return plan;
}
