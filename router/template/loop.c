#include "router/template/evaluator.h"

#include "router/template/build.h"

typedef struct loop {
    const node *statement;
    const scope *home;
    value source;  /* A list. */
    value *passed; /* The items that have passed the loop's `if` so far. */
    size_t n_tested, n_passed, index;
    int depth;
    value last_change;
} loop;

/* Whether the loop has an item `index`. As in Jinja, an item is tested only when it is needed, because the
 * body may change a namespace that the condition reads. */
static bool has_item(runtime *rt, loop *l, size_t index)
{
    while (l->n_passed <= index && l->n_tested < l->source.length) {
        size_t position = rt->position;
        value item = l->source.items[l->n_tested++];
        scope *s = scope_open(rt, l->home);
        execute_assignment(rt, s, l->statement->left, item);
        if (value_truth(evaluate_expression(rt, s, l->statement->condition)))
            l->passed[l->n_passed++] = item;
        runtime_release(rt, position);
    }
    return index < l->n_passed;
}

static loop *loop_create(runtime *rt, const scope *home, const node *n, value iterable, int depth)
{
    loop *l = RUNTIME_NEW(rt, loop, .statement = n, .home = home, .source = value_list(rt, iterable),
                          .depth = depth);
    l->passed = n->condition ? runtime_alloc(rt, l->source.length * sizeof(value)) : l->source.items;
    l->n_tested = l->n_passed = n->condition ? 0 : l->source.length;
    return l;
}

static flow run_turns(runtime *rt, loop *l)
{
    /* Jinja runs `else` unless some turn reached the end of the body. */
    bool finished_a_turn = false;
    for (; has_item(rt, l, l->index); l->index++) {
        size_t position = rt->position;
        scope *s = scope_open(rt, l->home);
        rt->line = l->statement->line;
        scope_bind(rt, s, SYMBOL_LOOP, (value){.kind = VALUE_LOOP, .loop = l});
        execute_assignment(rt, s, l->statement->left, l->passed[l->index]);
        flow result = execute_body(rt, s, l->statement->body);
        runtime_release(rt, position);
        finished_a_turn |= result == FLOW_NEXT;
        if (result == FLOW_BREAK)
            break;
    }
    return finished_a_turn ? FLOW_NEXT : execute_body(rt, scope_open(rt, l->home), l->statement->otherwise);
}

flow loop_execute(runtime *rt, const scope *s, const node *n)
{
    size_t position = rt->position;
    flow result = run_turns(rt, loop_create(rt, s, n, evaluate_expression(rt, s, n->right), 0));
    runtime_release(rt, position);
    return result;
}

value loop_recurse(runtime *rt, value loop_value, arguments given)
{
    const loop *outer = loop_value.loop;
    if (!outer->statement->variant || given.positional.length != 1 || given.keywords.length)
        runtime_fail(rt, "loop() needs a loop marked 'recursive', and one argument");
    size_t start = text_begin(rt);
    run_turns(rt,
              loop_create(rt, outer->home, outer->statement, given.positional.items[0], outer->depth + 1));
    return text_end(rt, start);
}

static value cycle(const invocation *c)
{
    if (!c->rest.positional.length)
        runtime_fail(c->rt, "loop.cycle() needs items");
    return c->rest.positional.items[c->self.loop->index % c->rest.positional.length];
}

static value changed(const invocation *c)
{
    if (value_equal(c->rt, c->self.loop->last_change, c->rest.positional))
        return value_bool(false);
    c->self.loop->last_change = c->rest.positional;
    runtime_pin(c->rt);
    return value_bool(true);
}

static int64_t count_items(runtime *rt, loop *l)
{
    has_item(rt, l, SIZE_MAX);
    return (int64_t)l->n_passed;
}

value loop_attribute(runtime *rt, value loop_value, value name)
{
    static const builtin methods[] = {
        {"cycle", cycle, .variadic = true}, {"changed", changed, .variadic = true}, {0}};
    loop *l = loop_value.loop;
    int64_t index = (int64_t)l->index;
    if (value_is_text(name, "index0") || value_is_text(name, "index"))
        return value_int(index + value_is_text(name, "index"));
    if (value_is_text(name, "first"))
        return value_bool(index == 0);
    if (value_is_text(name, "last"))
        return value_bool(!has_item(rt, l, index + 1));
    if (value_is_text(name, "previtem"))
        return index > 0 ? l->passed[index - 1] : ABSENT;
    if (value_is_text(name, "nextitem"))
        return has_item(rt, l, index + 1) ? l->passed[index + 1] : ABSENT;
    if (value_is_text(name, "length"))
        return value_int(count_items(rt, l));
    if (value_is_text(name, "revindex0") || value_is_text(name, "revindex"))
        return value_int(count_items(rt, l) - index - value_is_text(name, "revindex0"));
    if (value_is_text(name, "depth0") || value_is_text(name, "depth"))
        return value_int(l->depth + value_is_text(name, "depth"));
    return builtin_bind(rt, builtin_find(methods, name), loop_value);
}
