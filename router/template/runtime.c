#include "router/template/runtime.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/allowance.h"
#include "base/macros.h"
#include "base/utf8.h"

#ifdef BATON_SANITIZED
enum { CHUNK_BYTES = 0 }; /* A block for each object, so that the sanitizer sees its bounds and its end. */
#else
enum { CHUNK_BYTES = 32 << 10 };
#endif

enum { NS_PER_STEP = 10 };

/* Holds the allocations whose positions are in [start, end). */
typedef struct chunk {
    struct chunk *previous;
    size_t start, end;
    char data[];
} chunk;

bool runtime_try(runtime *rt, void (*job)(runtime *rt, void *data), void *data, error *err)
{
    rt->err = err;
    if (setjmp(rt->on_failure))
        return false;
    job(rt, data);
    return true;
}

void runtime_free(runtime *rt)
{
    while (rt->chunk) {
        chunk *previous = rt->chunk->previous;
        free(rt->chunk);
        rt->chunk = previous;
    }
    buf_free(&rt->text);
    vec_free(&rt->items);
}

void runtime_fail(runtime *rt, const char *format, ...)
{
    char cause[360];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    cause[utf8_whole_length((text_span){cause, strlen(cause)})] = '\0';
    if (rt->line)
        error_set(rt->err, "chat template, line %d: %s", rt->line, cause);
    else
        error_set(rt->err, "chat template: %s", cause);
    longjmp(rt->on_failure, 1);
}

void runtime_settle(runtime *rt)
{
    if (rt->steps > MAX_STEPS)
        runtime_fail(rt, "rendering takes more than %d steps", MAX_STEPS);
    if (!allowance_spend((rt->steps - rt->settled_steps) * NS_PER_STEP) ||
        !allowance_fits(rt->position + rt->text.length))
        runtime_fail(rt, "rendering goes over the request's budget");
    rt->settled_steps = rt->steps;
}

void *runtime_alloc(runtime *rt, size_t size)
{
    if (size > MAX_MEMORY_BYTES || rt->position + size > MAX_MEMORY_BYTES)
        runtime_fail(rt, "rendering needs more than %d MiB of memory", MAX_MEMORY_BYTES >> 20);
    size = ROUND_UP(size, sizeof(void *));
    if (!rt->chunk || rt->position + size > rt->chunk->end) {
        size_t capacity = MAX(size, (size_t)CHUNK_BYTES);
        chunk *fresh = xmalloc(sizeof *fresh + capacity);
        fresh->previous = rt->chunk;
        fresh->start = rt->position = rt->chunk ? rt->chunk->end : 0;
        fresh->end = fresh->start + capacity;
        rt->chunk = fresh;
    }
    rt->position += size;
    return rt->chunk->data + (rt->position - size - rt->chunk->start);
}

void runtime_release(runtime *rt, size_t position)
{
    rt->position = MAX(position, rt->pinned);
    while (rt->chunk && rt->chunk->previous && rt->position <= rt->chunk->start) {
        chunk *previous = rt->chunk->previous;
        free(rt->chunk);
        rt->chunk = previous;
    }
}
