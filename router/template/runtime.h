/* The memory and the budgets of one parse or one render, on one thread. The runtime owns everything that is
 * allocated under it, so a failure can unwind to runtime_try in one jump and leak nothing. */
#pragma once

#include <setjmp.h>

#include "base/buf.h"
#include "base/error.h"
#include "base/vec.h"

enum {
    MAX_STEPS = 200 * 1000 * 1000,
    MAX_DEPTH = 1500, /* Of statements, expressions, calls and data together. */
    MAX_MEMORY_BYTES = 512 << 20,
    MAX_TEXT_BYTES = 64 << 20,
    MAX_ITEMS = 4 << 20,
    STEPS_PER_SETTLEMENT = 1024,
    BYTES_PER_STEP = 32, /* For work done at the speed of memcpy. */
};

typedef struct {
    struct chunk *chunk;
    size_t position, pinned;     /* In bytes allocated. */
    size_t steps, settled_steps; /* The latter are paid from the thread's allowance. */
    int depth, line;
    buf text;                /* The output, and after it any strings under construction. */
    VEC(struct value) items; /* Sequences under construction. */
    error *err;
    jmp_buf on_failure;
} runtime;

/* Runs `job` under a runtime that starts zeroed. Returns false if it failed. */
bool runtime_try(runtime *rt, void (*job)(runtime *rt, void *data), void *data, error *err);
void runtime_free(runtime *rt);

/* Ends the job, naming the template's current line. */
__attribute__((noreturn, format(printf, 2, 3))) void runtime_fail(runtime *rt, const char *format, ...);

__attribute__((returns_nonnull)) void *runtime_alloc(runtime *rt, size_t size);
#define RUNTIME_NEW(rt, type, ...)                                                                           \
    ((type *)memcpy(runtime_alloc(rt, sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))

/* Frees what was allocated since `position`, except what has been pinned. */
void runtime_release(runtime *rt, size_t position);

/* Call after making an older object point to newer memory. */
static inline void runtime_pin(runtime *rt)
{
    rt->pinned = rt->position;
}

void runtime_settle(runtime *rt);

static inline void runtime_charge(runtime *rt, size_t steps)
{
    if ((rt->steps += steps) - rt->settled_steps >= STEPS_PER_SETTLEMENT)
        runtime_settle(rt);
}

static inline void runtime_enter(runtime *rt)
{
    runtime_charge(rt, 1);
    if (++rt->depth > MAX_DEPTH)
        runtime_fail(rt, "data or calls are nested too deeply");
}

static inline void runtime_leave(runtime *rt)
{
    rt->depth--;
}
