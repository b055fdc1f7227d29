/* The size of a piece of prefill, in the units that workers time and routers charge. */
#pragma once

#include <stdint.h>

typedef struct {
    int64_t tokens;
    int64_t attended; /* the earlier tokens that each of those attends to, summed */
} prompt_work;

/* Of computing positions `from` to `to` - 1. */
static inline prompt_work prompt_work_between(int64_t from, int64_t to)
{
    return (prompt_work){to - from, (to - from) * (from + to) / 2};
}

static inline prompt_work prompt_work_plus(prompt_work a, prompt_work b)
{
    return (prompt_work){a.tokens + b.tokens, a.attended + b.attended};
}

/* Never negative. */
static inline prompt_work prompt_work_minus(prompt_work a, prompt_work b)
{
    return (prompt_work){a.tokens > b.tokens ? a.tokens - b.tokens : 0,
                         a.attended > b.attended ? a.attended - b.attended : 0};
}
