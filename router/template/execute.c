#include "router/template/evaluator.h"

#include "router/template/build.h"
#include "router/template/print.h"

static void assign_attribute(runtime *rt, value object, value name, value v)
{
    if (object.kind != VALUE_NAMESPACE)
        value_reject(rt, object, "given attributes");
    value *slot = value_find(rt, *object.cell, name);
    if (slot) {
        *slot = v;
    } else {
        size_t start = items_begin(rt);
        for (size_t i = 0; i < 2 * (size_t)object.cell->length; i++)
            items_add(rt, object.cell->items[i]);
        items_put(rt, start, name, v);
        *object.cell = items_end(rt, start, VALUE_DICT);
    }
    if (!slot || v.kind > VALUE_FLOAT)
        runtime_pin(rt);
}

static void unpack(runtime *rt, scope *s, const node *targets, value v)
{
    value list = value_list(rt, v);
    size_t n_targets = 0;
    for (const node *target = targets; target; target = target->next)
        n_targets++;
    runtime_charge(rt, n_targets);
    if (n_targets != list.length)
        runtime_fail(rt, "cannot unpack %u values into %zu names", list.length, n_targets);
    runtime_enter(rt);
    for (const node *target = targets; target; target = target->next)
        execute_assignment(rt, s, target, *list.items++);
    runtime_leave(rt);
}

void execute_assignment(runtime *rt, scope *s, const node *target, value v)
{
    if (target->kind == NODE_NAME)
        scope_bind(rt, s, target->symbol, v);
    else if (target->kind == NODE_ATTRIBUTE)
        assign_attribute(rt, evaluate_expression(rt, s, target->left), target->constant, v);
    else
        unpack(rt, s, target->list, v);
}

static flow execute_with(runtime *rt, const scope *s, const node *n)
{
    scope *inner = scope_open(rt, s);
    for (const node *set = n->list; set; set = set->next)
        execute_assignment(rt, inner, set->left, evaluate_expression(rt, s, set->right));
    return execute_body(rt, inner, n->body);
}

static flow execute_statement(runtime *rt, scope *s, const node *n)
{
    size_t position = rt->position;
    rt->line = n->line;
    switch (n->kind) {
    case NODE_OUTPUT:
        print_str(rt, evaluate_expression(rt, s, n->left));
        runtime_release(rt, position);
        return FLOW_NEXT;
    case NODE_IF: {
        bool holds = value_truth(evaluate_expression(rt, s, n->condition));
        runtime_release(rt, position);
        return execute_body(rt, s, holds ? n->body : n->otherwise);
    }
    case NODE_FOR:
        return loop_execute(rt, s, n);
    case NODE_SET:
        execute_assignment(rt, s, n->left, evaluate_expression(rt, s, n->right));
        return FLOW_NEXT;
    case NODE_WITH:
        return execute_with(rt, s, n);
    default:
        return n->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

flow execute_body(runtime *rt, scope *s, const node *body)
{
    flow result = FLOW_NEXT;
    runtime_enter(rt);
    for (const node *n = body; n && result == FLOW_NEXT; n = n->next)
        result = execute_statement(rt, s, n);
    runtime_leave(rt);
    return result;
}

static bool macro_mentions(const node *definition, int symbol)
{
    return definition->variant & (1 << symbol);
}

/* The parameter of that name, unless one of the first `n_filled` has it. */
static const node *find_parameter(runtime *rt, const node *definition, size_t n_filled, value name)
{
    size_t index = 0;
    for (const node *parameter = definition->list; parameter; parameter = parameter->next, index++)
        if (value_equal(rt, parameter->constant, name) && index >= n_filled)
            return parameter;
    return NULL;
}

static void bind_positional(runtime *rt, scope *s, const node *definition, value positional)
{
    for (const node *parameter = definition->list; parameter; parameter = parameter->next) {
        runtime_charge(rt, 1);
        bool is_given = positional.length > 0;
        scope_bind(rt, s, parameter->symbol,
                   is_given ? *positional.items++ : value_undefined(parameter->constant));
        positional.length -= is_given;
    }
    if (macro_mentions(definition, SYMBOL_VARARGS))
        scope_bind(rt, s, SYMBOL_VARARGS, positional);
    else if (positional.length)
        runtime_fail(rt, "too many arguments for the macro '%.*s'", TEXT_OF(definition->constant));
}

static void bind_keywords(runtime *rt, scope *s, const node *definition, arguments given)
{
    size_t start = items_begin(rt);
    for (size_t i = 0; i < given.keywords.length; i++) {
        value name = given.keywords.items[2 * i], v = given.keywords.items[2 * i + 1];
        const node *parameter = find_parameter(rt, definition, given.positional.length, name);
        if (parameter)
            scope_bind(rt, s, parameter->symbol, v);
        else if (macro_mentions(definition, SYMBOL_CALLER) && value_is_text(name, "caller"))
            scope_bind(rt, s, SYMBOL_CALLER, v);
        else if (macro_mentions(definition, SYMBOL_KWARGS))
            items_put(rt, start, name, v);
        else
            runtime_fail(rt, "the macro '%.*s' takes no keyword '%.*s'", TEXT_OF(definition->constant),
                         TEXT_OF(name));
    }
    if (macro_mentions(definition, SYMBOL_KWARGS))
        scope_bind(rt, s, SYMBOL_KWARGS, items_end(rt, start, VALUE_DICT));
}

static void bind_defaults(runtime *rt, scope *s, const node *definition, arguments given)
{
    size_t index = 0;
    for (const node *parameter = definition->list; parameter; parameter = parameter->next)
        if (index++ >= given.positional.length && parameter->left &&
            !value_find(rt, given.keywords, parameter->constant))
            scope_bind(rt, s, parameter->symbol, evaluate_expression(rt, s, parameter->left));
}

value execute_macro(runtime *rt, const macro *m, arguments given)
{
    int line = rt->line;
    size_t start = text_begin(rt), position = rt->position;
    scope *s = scope_open(rt, m->home);
    bind_positional(rt, s, m->definition, given.positional);
    bind_keywords(rt, s, m->definition, given);
    bind_defaults(rt, s, m->definition, given);
    execute_body(rt, s, m->definition->body);
    runtime_release(rt, position);
    rt->line = line;
    return text_end(rt, start);
}
