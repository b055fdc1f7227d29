#include "base/allowance.h"

static _Thread_local allowance *current;

void allowance_use(allowance *a)
{
    current = a;
}

static bool goes_on(allowance *a, bool is_enough, allowance_state shortage)
{
    if (a->state != ALLOWANCE_OPEN)
        return false;
    if (a->withdrawn && atomic_load_explicit(a->withdrawn, memory_order_relaxed))
        a->state = ALLOWANCE_WITHDRAWN;
    else if (!is_enough)
        a->state = shortage;
    return a->state == ALLOWANCE_OPEN;
}

bool allowance_spend(size_t work_ns)
{
    if (!current)
        return true;
    if (!goes_on(current, work_ns <= current->work_ns, ALLOWANCE_NO_WORK))
        return false;
    current->work_ns -= work_ns;
    return true;
}

bool allowance_fits(size_t n_bytes)
{
    return !current || goes_on(current, n_bytes <= current->bytes, ALLOWANCE_NO_MEMORY);
}

bool allowance_take(size_t n_bytes)
{
    if (!allowance_fits(n_bytes))
        return false;
    if (current)
        current->bytes -= n_bytes;
    return true;
}

size_t allowance_bytes_left(void)
{
    return current ? current->bytes : SIZE_MAX;
}
