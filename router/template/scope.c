#include "router/template/evaluator.h"

typedef struct binding {
    uint32_t symbol;
    value content;
    struct binding *next;
} binding;

scope *scope_open(runtime *rt, const scope *outer)
{
    return RUNTIME_NEW(rt, scope, .outer = outer, .globals = outer->globals);
}

static binding *find_binding(runtime *rt, const scope *s, uint32_t symbol)
{
    size_t n_passed = 0;
    binding *b = s->bindings;
    for (; b && b->symbol != symbol; b = b->next)
        n_passed++;
    runtime_charge(rt, n_passed / 8);
    return b;
}

void scope_bind(runtime *rt, scope *s, uint32_t symbol, value v)
{
    binding *b = find_binding(rt, s, symbol);
    if (b)
        b->content = v;
    else
        s->bindings = RUNTIME_NEW(rt, binding, symbol, v, s->bindings);
}

value scope_look_up(runtime *rt, const scope *s, uint32_t symbol)
{
    const value *globals = s->globals;
    for (; s; s = s->outer) {
        const binding *b = find_binding(rt, s, symbol);
        if (b)
            return b->content;
    }
    return globals[symbol];
}
