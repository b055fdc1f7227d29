/* The size of a piece of prefill, in the units that workers time and routers charge. */
#pragma once

#include <stdint.h>

typedef struct {
    int64_t tokens;
    int64_t attended;  /* the earlier tokens that each of those attends to, summed */
    int64_t n_prompts; /* that have some of those tokens */
} prompt_work;

/* Of computing positions `from` to `to` - 1. */
static inline prompt_work prompt_work_between(int64_t from, int64_t to)
{
    return (prompt_work){to - from, (to - from) * (from + to) / 2, to > from};
}

static inline prompt_work prompt_work_plus(prompt_work a, prompt_work b)
{
    return (prompt_work){a.tokens + b.tokens, a.attended + b.attended, a.n_prompts + b.n_prompts};
}

/* Never negative. */
static inline prompt_work prompt_work_minus(prompt_work a, prompt_work b)
{
    return (prompt_work){a.tokens > b.tokens ? a.tokens - b.tokens : 0,
                         a.attended > b.attended ? a.attended - b.attended : 0,
                         a.n_prompts > b.n_prompts ? a.n_prompts - b.n_prompts : 0};
}
